# Builds this folder once for each instruction set. Only those files use such instructions, so the library still loads on
# a processor without them.
include(CheckCXXSourceCompiles)

if(MSVC)
    set(avx2_options /arch:AVX2)
    set(avx_vnni_options /arch:AVX2)
    set(avx512_options /arch:AVX512)
    set(avx512_vbmi_options /arch:AVX512)
else()
    set(avx2_options -mavx2 -mfma -mf16c)
    if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
        # GCC spills vectors with aligned moves, to a stack that Windows aligns to only 16 bytes.
        list(APPEND avx2_options -Wa,-muse-unaligned-vector-move)
    endif()
    set(avx_vnni_options ${avx2_options} -mavxvnni)
    set(avx512_options ${avx2_options} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
    set(avx512_vbmi_options ${avx512_options} -mavx512vbmi)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU") # GCC 12 warns falsely about its own 512-bit intrinsics
        list(APPEND avx512_vbmi_options -Wno-uninitialized -Wno-maybe-uninitialized)
    endif()
endif()

function(check_compiles options source result)
    list(JOIN options " " CMAKE_REQUIRED_FLAGS)
    set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY) # to link, Zig would build its C++ library again for these options
    unset(${result} CACHE) # the folder may have moved to another machine
    check_cxx_source_compiles("${source}" ${result})
endfunction()

set(sets avx2 avx_vnni avx512 avx512_vbmi)
if(STRATA_NATIVE AND NOT MSVC)
    check_compiles(-march=native "int main() { return __AVX512VNNI__; }" NATIVE_AVX512)
    check_compiles(-march=native "int main() { return __AVXVNNI__; }" NATIVE_AVX_VNNI)
    if(NATIVE_AVX512)
        set(sets avx2 avx512 avx512_vbmi)
    elseif(NATIVE_AVX_VNNI)
        set(sets avx2 avx_vnni)
    else()
        set(sets avx2)
    endif()
endif()
if(avx_vnni IN_LIST sets) # it needs GCC 11, Clang 12 or Visual Studio 2022
    check_compiles("${avx_vnni_options}" "#include <immintrin.h>
        __m256i value;
        int main() { value = _mm256_dpbusd_avx_epi32(value, value, value); }" COMPILES_AVX_VNNI)
    if(NOT COMPILES_AVX_VNNI)
        list(REMOVE_ITEM sets avx_vnni)
    endif()
endif()

foreach(set IN LISTS sets)
    target_sources(strata_objects PRIVATE cpu/x86/${set}.cpp)
    set_source_files_properties(cpu/x86/${set}.cpp PROPERTIES COMPILE_OPTIONS "${${set}_options}")
    string(TOUPPER ${set} name)
    set_property(SOURCE cpu/instructions.cpp APPEND PROPERTY COMPILE_DEFINITIONS STRATA_HAS_${name})
endforeach()
