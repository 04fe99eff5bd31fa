cmake_minimum_required(VERSION 3.24)
project(strata_kernels CXX)

option(STRATA_CUDA "Build the CUDA expert cache" OFF)
option(STRATA_TESTS "Build the kernels' tests" OFF)
set(STRATA_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(MSVC)
    add_compile_definitions(NOMINMAX)
else()
    add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
endif()
if(STRATA_SANITIZE)
    add_compile_options(-fsanitize=${STRATA_SANITIZE} -fno-sanitize-recover=all)
    add_link_options(-fsanitize=${STRATA_SANITIZE})
endif()

add_library(strata_objects OBJECT
    cpu/attention.cpp
    cpu/codebooks.cpp
    cpu/dense.cpp
    cpu/experts.cpp
    cpu/kernel.cpp
    ggml/claims.cpp
    ggml/executor.cpp
    ggml/exports.cpp
    ggml/fusion.cpp
    ggml/host.cpp
    ggml/registry.cpp
    tiers/catalog.cpp
    tiers/disk_tier.cpp
    tiers/forecast.cpp
    tiers/reader.cpp
    tiers/slot_table.cpp
    tiers/system_queue.cpp
    tiers/tiered_job.cpp)
find_package(Threads REQUIRED)
target_include_directories(strata_objects PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(strata_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
    # Only these two files use such instructions, so the library still loads on a processor without them.
    if(MSVC)
        set(avx2_options /arch:AVX2)
        set(avx512_options /arch:AVX512)
    else()
        set(avx2_options -mavx2 -mfma -mf16c)
        if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
            # GCC spills vectors with aligned moves, to a stack that Windows aligns to only 16 bytes.
            list(APPEND avx2_options -Wa,-muse-unaligned-vector-move)
        endif()
        set(avx512_options ${avx2_options} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
    endif()
    set_source_files_properties(cpu/x86/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2_options}")
    set_source_files_properties(cpu/x86/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512_options}")
    target_sources(strata_objects PRIVATE cpu/x86/avx2.cpp cpu/x86/avx512.cpp)
    target_compile_definitions(strata_objects PUBLIC STRATA_X86)
endif()

if(STRATA_CUDA)
    set(CMAKE_CUDA_STANDARD 17)
    set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
    set(CMAKE_CUDA_ARCHITECTURES native CACHE STRING "The GPUs to compile for")
    enable_language(CUDA)
    add_library(strata_kernels MODULE cuda/cuda_tier.cu)
else()
    add_library(strata_kernels MODULE tiers/no_gpu_tier.cpp)
endif()
target_link_libraries(strata_kernels PRIVATE strata_objects)
set_target_properties(strata_kernels PROPERTIES PREFIX "")
if(MINGW)
    target_link_options(strata_kernels PRIVATE -static)
endif()
install(TARGETS strata_kernels LIBRARY DESTINATION strata_cli/backend)

if(STRATA_TESTS)
    add_subdirectory(tests)
endif()
