# Built and run by tests/native in the Python suite, which knows where ggml's libraries and headers are.
file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
list(FILTER tests EXCLUDE REGEX abi_test) # it is compiled against ggml's own headers
add_executable(kernel_tests main.cpp ${tests})
target_include_directories(kernel_tests BEFORE PRIVATE cuda_shim)
target_compile_options(kernel_tests PRIVATE -fno-strict-aliasing)
target_link_libraries(kernel_tests PRIVATE strata_objects)
