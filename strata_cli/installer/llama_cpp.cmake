# Read at the start of llama-cpp-python's build, to leave out what Strata never loads.

# Half of the compiling. The package forces this on in the cache, which a plain variable hides.
set(LLAMA_BUILD_COMMON OFF)

# Only tables, which GCC takes six times as long to compile when it optimizes.
function(strata_leave_tables_unoptimized)
    set_property(SOURCE vendor/llama.cpp/src/unicode-data.cpp TARGET_DIRECTORY llama
        APPEND PROPERTY COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-O0>)
endfunction()
cmake_language(DEFER CALL strata_leave_tables_unoptimized)
