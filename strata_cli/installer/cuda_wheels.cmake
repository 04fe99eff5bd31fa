# Read at the start of ggml's build, to show CMake the libraries in NVIDIA's wheels. Those are packed for running:
# they have only their versioned names, and cuBLAS has no import libraries.

set(toolkit "$ENV{CUDAToolkit_ROOT}")
set(CUDAToolkit_ROOT "${toolkit}" CACHE PATH "")
cmake_path(GET toolkit FILENAME folder)
string(REPLACE "cu" "" major "${folder}")

# Makes an import library of the functions that a header declares.
function(strata_import name header)
    file(READ "${toolkit}/include/${header}" text)
    string(REGEX MATCHALL "CUBLASWINAPI[ \r\n]+cublas[A-Za-z0-9_]+" functions "${text}")
    list(TRANSFORM functions REPLACE "CUBLASWINAPI[ \r\n]+" "")
    list(REMOVE_DUPLICATES functions)
    list(JOIN functions "\n" exports)
    set(stem "${CMAKE_CURRENT_BINARY_DIR}/${name}")
    file(WRITE "${stem}.def" "LIBRARY ${name}64_${major}.dll\nEXPORTS\n${exports}\n")
    execute_process(COMMAND ${CMAKE_AR} /machine:x64 "/def:${name}.def" "/out:${name}.lib"
        WORKING_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}" COMMAND_ERROR_IS_FATAL ANY)
    set(CUDA_${name}_LIBRARY "${stem}.lib" CACHE FILEPATH "")
endfunction()

if(WIN32)
    strata_import(cublas cublas_api.h)
    strata_import(cublasLt cublasLt.h)
else()
    foreach(name cudart cublas cublasLt)
        set(CUDA_${name}_LIBRARY "${toolkit}/lib/lib${name}.so.${major}" CACHE FILEPATH "")
    endforeach()
    set(CUDA_CUDART "${CUDA_cudart_LIBRARY}" CACHE FILEPATH "")
    # The wheels have no stub of the driver, so the real one is linked to.
    find_library(CUDA_cuda_driver_LIBRARY libcuda.so.1 PATHS /usr/lib/wsl/lib ENV LD_LIBRARY_PATH REQUIRED)
    # nvcc looks for its own libraries in lib64.
    string(APPEND CMAKE_CUDA_FLAGS_INIT " \"-L${toolkit}/lib\"")
endif()
