# A script that a build runs as `cmake -Dlistings=<files> -Doutput=<file> -P extract_pointwise.cmake`.
# It writes `output`, a .cu file with the EXT_POINTWISE lines of the preprocessed files `listings`.
# build_settings.txt describes the method. The lines are never held in a CMake list, which would
# split them at their semicolons.
cmake_policy(VERSION 3.25)
include("${CMAKE_CURRENT_LIST_DIR}/build_settings.cmake")
ext_read_settings_(pointwise_line_pattern pointwise_header)

set(lines "")
foreach(listing IN LISTS listings)
  file(READ "${listing}" text)
  while(text MATCHES "${pointwise_line_pattern}(.*)")
    string(APPEND lines "#line ${CMAKE_MATCH_1} ${CMAKE_MATCH_2}\n${CMAKE_MATCH_4}\n")
    set(text "${CMAKE_MATCH_5}") # what follows the match
  endwhile()
endforeach()
if(NOT lines STREQUAL "")
  string(PREPEND lines "#include <${pointwise_header}>\n")
endif()

# nvcc is slow, so the file is left untouched, and is not compiled again, unless the lines changed.
file(WRITE "${output}.new" "${lines}")
file(COPY_FILE "${output}.new" "${output}" ONLY_IF_DIFFERENT)
