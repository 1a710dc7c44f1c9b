/* Finds the op that an XLA program names. A compiled program may outlive its process, so it knows a
 * library by a key, and not by an address. */
#include <stdatomic.h>
#include <stdlib.h>

#include "xla.h"

typedef struct known_library {
  struct known_library *older;
  const ext_library *library;
  char key[];
} known_library;

static _Atomic(known_library *) newest;

ext_status ext_xla_add_library(const char *key, const ext_library *library) {
  size_t key_size = strlen(key) + 1;
  known_library *known = malloc(sizeof *known + key_size);
  if (!known) return ext_fail(EXT_OUT_OF_MEMORY, "there is no memory to note the library %s", key);
  *known = (known_library){newest, library};
  memcpy(known->key, key, key_size);
  while (!atomic_compare_exchange_weak(&newest, &known->older, known)) {
  }
  return EXT_OK;
}

const ext_op *xla_find_op(XLA_FFI_ByteSpan key, XLA_FFI_ByteSpan name) {
  const known_library *known = newest;
  while (known && !span_is(key, known->key)) known = known->older;
  const ext_op *op = known ? ext_host_newest_op(known->library) : NULL;
  while (op && !span_is(name, op->name)) op = op->older;
  if (!op) {
    ext_fail(EXT_RUNTIME_ERROR,
             "%.*s: the program was made with the library %.*s; load that very build of it first",
             (int)name.len, name.ptr, (int)key.len, key.ptr);
  }
  return op;
}
