# The libFuzzer programs, which `make fuzz` builds and runs.

# Only the runtime guides the fuzzers: counting the branches of kernels would just slow them.
target_compile_options(ext_runtime PRIVATE -fsanitize=fuzzer-no-link)

# They run on the baseline alone, so the other kernels need only link.
foreach(isa IN LISTS ext_wide_isas)
  target_compile_options(ext_runtime_${isa} PRIVATE -O0 -fno-sanitize=all)
  target_compile_options(ext_ops_${isa} PRIVATE -O0 -fno-sanitize=all)
endforeach()

foreach(name declarations dlpack formulas saved)
  add_executable(fuzz_${name} ${name}.c)
  target_compile_definitions(fuzz_${name} PRIVATE _GNU_SOURCE)
  target_compile_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz_${name} PRIVATE ext_objects)
endforeach()

# A copy of the compiler, as the ext_formula program has no fuzzer to count its branches for.
get_target_property(compiler_sources ext_formula_compiler SOURCES)
target_sources(fuzz_formulas PRIVATE ${compiler_sources})

# Its `echo` has every kind of attribute.
target_sources(fuzz_saved PRIVATE ../python/libraries/probes.c)
target_compile_definitions(fuzz_saved PRIVATE EXT_LIBRARY="probes")
