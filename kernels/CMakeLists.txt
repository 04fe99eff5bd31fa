cmake_minimum_required(VERSION 3.24)
project(strata_kernels CXX)

option(STRATA_CUDA "Build the expert engine's driver for CUDA" OFF)
set(STRATA_NVRTC "" CACHE STRING "The release of NVRTC's wheel to use, such as 13.0. If empty, nvcc is tried first.")
option(STRATA_NATIVE "Leave out the kernels that this processor would not use, except AVX2's" OFF)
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
    add_compile_options(-Wall -Wextra)
endif()
if(STRATA_SANITIZE)
    add_compile_options(-fsanitize=${STRATA_SANITIZE} -fno-sanitize-recover=all)
    add_link_options(-fsanitize=${STRATA_SANITIZE})
endif()

file(GLOB sources CONFIGURE_DEPENDS cpu/*.cpp ggml/*.cpp gpu/*.cpp tiers/*.cpp)
add_library(strata_objects OBJECT ${sources})
include(unity.cmake)
find_package(Threads REQUIRED)
target_include_directories(strata_objects PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(strata_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
    include(cpu/x86/instructions.cmake)
endif()

# The stand-in for CUDA links these objects too, with a device_hooks.cpp of its own.
set_source_files_properties(gpu/device_hooks.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
file(GENERATE OUTPUT objects-$<CONFIG>.txt CONTENT "$<JOIN:$<TARGET_OBJECTS:strata_objects>,\n>\n")

add_library(strata_kernels MODULE)
if(STRATA_CUDA)
    find_package(Python REQUIRED COMPONENTS Interpreter)
    add_custom_command(OUTPUT cuda_images.cpp VERBATIM
        COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cuda/compile.py cuda_images.cpp
            "--nvrtc=${STRATA_NVRTC}" "--nvcc=${CMAKE_CUDA_COMPILER}"
        DEPENDS cuda/compile.py cuda/kernels.cu gpu/kernels.h)
    target_sources(strata_kernels PRIVATE cuda/api.cpp cuda/driver.cpp ${PROJECT_BINARY_DIR}/cuda_images.cpp)
    set_source_files_properties(gpu/device_hooks.cpp PROPERTIES COMPILE_DEFINITIONS STRATA_CUDA)
endif()
target_link_libraries(strata_kernels PRIVATE strata_objects)
set_target_properties(strata_kernels PROPERTIES PREFIX "")
if(MINGW AND NOT CMAKE_CXX_COMPILER MATCHES "/zig(\\.exe)?$") # Zig needs no telling, and would make an archive
    target_link_options(strata_kernels PRIVATE -static)
endif()
install(TARGETS strata_kernels LIBRARY DESTINATION strata_cli/llama)

if(STRATA_TESTS)
    add_subdirectory(tests)
endif()
