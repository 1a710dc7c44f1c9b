/* The names of the dtypes, in the order of ext_dtype. */
#include <strings.h>

#include "syntax.h"

static const char *const names[] = {
    "",        "bool",     "int8",    "int16",   "int32",         "int64",
    "uint8",   "uint16",   "uint32",  "uint64",  "float8_e4m3fn", "float8_e5m2",
    "float16", "bfloat16", "float32", "float64", "complex64",     "complex128"};
enum { COUNT = sizeof names / sizeof *names, USABLE = BOOLS | INTEGERS | FLOAT8S | FLOATS };

const char *dtype_name(int dtype) { return names[dtype]; }

int dtype_named(source *s, token name) {
  for (int dtype = 1; dtype < COUNT; dtype++) {
    if (strcasecmp(name.text, names[dtype]) != 0) continue;
    if (USABLE >> dtype & 1) return dtype;
    fail(s, name.at,
         "a formula computes with reals and with int64, so %s needs a hand-written kernel",
         name.text);
  }
  return 0;
}

void dtypes_consider(guess *g) {
  for (int dtype = 1; dtype < COUNT; dtype++) guess_consider(g, names[dtype]);
}
