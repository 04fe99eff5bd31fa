# Builds with Zig's Clang, linker and C++ library, on a machine that has no compiler of its own.

set(zig "$ENV{STRATA_ZIG_FOLDER}/zig")
if(CMAKE_HOST_WIN32)
    string(APPEND zig ".exe")
endif()

set(CMAKE_AR "${zig}" CACHE FILEPATH "")
set(CMAKE_RC_COMPILER "${zig}") # CMake wants one on Windows, though there are no resources to compile
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF) # Zig refuses the option for it
foreach(language C CXX ASM)
    # Zig would use every instruction of this processor, and the code that chooses the kernels must run on any.
    # It compiles its own libraries for each level of optimization that it meets, and faster with no symbols.
    set(CMAKE_${language}_FLAGS_INIT "-mcpu=baseline -O2 -g0 -s")
endforeach()
set(CMAKE_C_COMPILER "${zig}" cc)
set(CMAKE_CXX_COMPILER "${zig}" c++)
set(CMAKE_ASM_COMPILER "${zig}" cc)

set(CMAKE_USER_MAKE_RULES_OVERRIDE "${CMAKE_CURRENT_LIST_DIR}/zig_archives.cmake")

if(PROJECT_NAME STREQUAL "strata_kernels" AND CMAKE_HOST_SYSTEM_NAME STREQUAL "Linux")
    set(CMAKE_PROJECT_strata_kernels_INCLUDE "${CMAKE_CURRENT_LIST_DIR}/zig_cpp_library.cmake")
    # So CMake's own trials must not link, or Zig would build all of that library for them.
    set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
    set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)
endif()
