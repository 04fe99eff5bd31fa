# Built and run by tests/native in the Python suite, which knows where ggml's libraries and headers are.
add_executable(kernel_tests main.cpp attention_test.cpp claims_test.cpp products_test.cpp experts_test.cpp tiers_test.cpp)
target_include_directories(kernel_tests BEFORE PRIVATE cuda_shim)
target_compile_options(kernel_tests PRIVATE -fno-strict-aliasing)
target_link_libraries(kernel_tests PRIVATE strata_objects)
