# Writes `output`, a .cu file with the EXT_POINTWISE lines of the preprocessed files in `listings`.
# Their text is never held in a list, which would split it at semicolons.
cmake_policy(VERSION 3.25)

# What the macro leaves behind: a line number, a file, and the text.
set(gap "[ \t\n]")
set(quoted [["([^"\]|\\.)*"]])
set(pattern "@${gap}*ext_pointwise${gap}+([0-9]+)${gap}+(${quoted})([^@]*)@(.*)")

set(lines "")
foreach(listing IN LISTS listings)
  file(READ "${listing}" text)
  while(text MATCHES "${pattern}")
    string(APPEND lines "#line ${CMAKE_MATCH_1} ${CMAKE_MATCH_2}\n${CMAKE_MATCH_4}\n")
    set(text "${CMAKE_MATCH_5}")
  endwhile()
endforeach()
if(NOT lines STREQUAL "")
  string(PREPEND lines "#include <ext_tensor/pointwise.h>\n")
endif()

# nvcc is slow, so it runs again only if the lines have changed.
file(WRITE "${output}.new" "${lines}")
file(COPY_FILE "${output}.new" "${output}" ONLY_IF_DIFFERENT)
