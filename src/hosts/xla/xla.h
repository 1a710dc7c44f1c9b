/* The adapter for XLA, which JAX compiles to. One custom call serves every op.
 * python/ext_tensor/jax/_xla.py writes what this reads.
 *
 * The attribute "@library" names a build of a library, and "@op" one of its ops. Each param has an
 * attribute of its own name, unless it is absent or an empty list:
 *  - Bools and ints are an array of int64, and floats one of float64.
 *  - Strings, choices and dtypes are one string, in which a NUL ends each.
 *  - Tensors are a string with a letter for each. They take the buffers in order.
 *  - A plain number in a tensor's place is an int64, uint64 or float64, or a complex pair of those.
 *  - A number whose value comes at run time, be it an attribute or in a tensor's place, is a string
 *    with a letter for each entry, as for tensors. Each takes a buffer of 8 bytes.
 *
 * A `mut` input's buffer is a result too. Those results come last, and are not read here. */
#pragma once

#include <xla/ffi/api/c_api.h>

#include "dispatch/host.h"

enum {
  XLA_BUFFER = 'b',
  XLA_SHAPE = 's',    /* an input that is not read: its buffer has a first dim of 0, then its own */
  XLA_UNWANTED = '-', /* an output, which has no buffer */
  XLA_FLOAT = 'f',    /* a float64 at run time */
  XLA_INT = 'i',      /* an int64 at run time */
};

typedef struct xla_block {
  struct xla_block *next;
  void *scratch; /* from XLA's allocator, to free with the block; or NULL */
  size_t scratch_bytes;
  _Alignas(16) char memory[];
} xla_block;

typedef struct xla_call {
  ext_host host; /* first, so that its callbacks can find the rest */
  const XLA_FFI_CallFrame *frame;
  const ext_op *op;
  ext_place place;
  int64_t operands_taken, results_taken;
  xla_block *blocks;
} xla_call;

/* ---- handler.c ---- */

EXT_API XLA_FFI_Handler ext_xla_cpu, ext_xla_gpu;

/* Memory for the length of the call, or NULL. */
void *xla_memory(xla_call *call, size_t bytes);

/* ---- arguments.c ---- */

/* Empty if there is no such string. */
XLA_FFI_ByteSpan xla_string(const XLA_FFI_CallFrame *frame, const char *name);

/* Fills `args`, which has room for each argument of the op. */
ext_status xla_read_arguments(xla_call *call, ext_arg *args);

/* The host's `destinations`. */
ext_tensor **xla_read_output(ext_host *host, int output, int64_t count);

/* ---- libraries.c ---- */

/* Lets programs name a library by `key`, which is copied. */
EXT_API ext_status ext_xla_add_library(const char *key, const ext_library *library);

const ext_op *xla_find_op(XLA_FFI_ByteSpan key, XLA_FFI_ByteSpan name);

static inline bool span_is(XLA_FFI_ByteSpan span, const char *text) {
  return strlen(text) == span.len && memcmp(span.ptr, text, span.len) == 0;
}
