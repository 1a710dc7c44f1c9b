# The formula compiler. All but main.c is an object library, so that the fuzzer can link it too.
file(GLOB sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/main[.]c$")
add_library(ext_formula_compiler OBJECT ${sources})
target_compile_options(ext_formula_compiler PRIVATE -Wno-missing-field-initializers)

add_executable(ext_formula main.c)
add_executable(ext_tensor::formula ALIAS ext_formula)
set_target_properties(ext_formula PROPERTIES EXPORT_NAME formula)
target_link_libraries(ext_formula PRIVATE ext_formula_compiler m)
