/* Looks up the dtypes that a formula names. */
#include <strings.h>

#include "syntax.h"

#define NAME(constant, name, ...) [constant] = (name),
static const char *const names[] = {"", EXT_DTYPES_(NAME)};
enum { COUNT = EXT_DTYPE_END_, USABLE = BOOLS | INTEGERS | FLOAT8S | FLOATS };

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
