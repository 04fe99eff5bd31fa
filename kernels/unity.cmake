# Compiles each folder's files as one. Most of their time goes on the standard library's headers, and a first run waits
# for this build.
set_target_properties(strata_objects PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    file(STRINGS ${source} windows_header REGEX "<windows.h>") # its macros would reach the files that follow
    if(NOT windows_header)
        set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
endforeach()
# Each of these has a name that a neighbour uses for something else.
set_source_files_properties(cpu/codebooks.cpp ggml/delta_fusion.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
