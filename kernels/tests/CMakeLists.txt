# Built and run by the Python suite, which knows where ggml's libraries and headers are.
file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
list(FILTER tests EXCLUDE REGEX abi_test) # it is compiled against ggml's own headers
add_executable(kernel_tests main.cpp ${tests})
target_compile_options(kernel_tests PRIVATE -fno-strict-aliasing)
target_link_libraries(kernel_tests PRIVATE strata_objects)

add_executable(gpu_tests gpu/engine_test.cpp gpu/division_test.cpp gpu/device.cpp)
target_link_libraries(gpu_tests PRIVATE strata_objects)
