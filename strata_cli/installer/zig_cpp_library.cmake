# Compiles only the parts of Zig's C++ library that the kernels use. Zig would compile all of it, which takes as long as
# the rest of the set-up. If the kernels come to need another part, the linker names a symbol of it.

set(zig_sources "$ENV{STRATA_ZIG_FOLDER}/lib")

# The files after TOGETHER are compiled as one. Each of those after ALONE defines a class anew.
function(add_parts library)
    cmake_parse_arguments(PARSE_ARGV 1 parts "" "" "TOGETHER;ALONE")
    list(TRANSFORM parts_TOGETHER PREPEND "${zig_sources}/${library}/src/")
    list(TRANSFORM parts_ALONE PREPEND "${zig_sources}/${library}/src/")
    add_library(${library} STATIC ${parts_TOGETHER} ${parts_ALONE})
    set_source_files_properties(${parts_TOGETHER} PROPERTIES UNITY_GROUP all)
    set_target_properties(${library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP POSITION_INDEPENDENT_CODE ON)
    target_include_directories(${library} PRIVATE "${zig_sources}/libcxx/src" "${zig_sources}/libcxx/libc")
    target_compile_options(${library} PRIVATE -std=c++23 -w -fvisibility=hidden)
    target_compile_definitions(${library} PRIVATE
        _LIBCPP_BUILDING_LIBRARY _LIBCXXABI_BUILDING_LIBRARY LIBCXX_BUILDING_LIBCXXABI LIBCXXABI_NON_DEMANGLING_TERMINATE)
endfunction()

add_parts(libcxx
    TOGETHER algorithm.cpp call_once.cpp chrono.cpp condition_variable.cpp exception.cpp functional.cpp future.cpp
        hash.cpp mutex.cpp new.cpp new_helpers.cpp optional.cpp stdexcept.cpp string.cpp system_error.cpp thread.cpp
        variant.cpp verbose_abort.cpp
    ALONE condition_variable_destructor.cpp error_category.cpp memory.cpp mutex_destructor.cpp)
add_parts(libcxxabi
    TOGETHER abort_message.cpp cxa_aux_runtime.cpp cxa_default_handlers.cpp cxa_exception.cpp cxa_exception_storage.cpp
        cxa_guard.cpp cxa_handlers.cpp cxa_personality.cpp cxa_thread_atexit.cpp cxa_virtual.cpp fallback_malloc.cpp
        private_typeinfo.cpp stdlib_exception.cpp stdlib_stdexcept.cpp stdlib_typeinfo.cpp)

link_libraries(libcxx libcxxabi unwind)
# Without -Bsymbolic, `new` would be that of llama.cpp's C++ library, whose exceptions this one can't catch.
add_link_options(-nostdlib++ LINKER:--no-undefined LINKER:-Bsymbolic)
