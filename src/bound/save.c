/* Writes a bound op in the format of format.h. */
#include "base/crc32.h"
#include "bound/bound.h"
#include "bound/format.h"

/* A cursor in the output. If `bytes` is NULL it only counts, so the same code also finds the saved
 * size. */
typedef struct writer {
  char *bytes;
  size_t size;
} writer;

static void write_bytes(writer *out, const void *bytes, size_t size) {
  if (out->bytes) memcpy(out->bytes + out->size, bytes, size);
  out->size += size;
}

static void write_word(writer *out, int64_t word) { write_bytes(out, &word, WORD); }
static void write_text(writer *out, const char *text) { write_bytes(out, text, strlen(text) + 1); }

static ext_status write_tensor(writer *out, const ext_tensor *tensor) {
  write_text(out, ext_dtype_name(tensor->dtype));
  write_word(out, tensor->ndim);
  write_bytes(out, tensor->shape, (size_t)tensor->ndim * WORD);
  if (out->bytes) {
    ext_tensor saved;
    EXT_TRY(ext_host_wrap(&saved, ext_cpu(), tensor->dtype, tensor->ndim, tensor->shape, NULL,
                          out->bytes + out->size));
    EXT_TRY(tensor_copy(&saved, tensor));
  }
  out->size += tensor_bytes(tensor);
  return EXT_OK;
}

static saved_kind kind_of(const ext_arg *arg) {
  switch (arg->kind) {
    case EXT_ARG_INT: return SAVED_INT;
    case EXT_ARG_FLOAT: return SAVED_FLOAT;
    case EXT_ARG_STRING: return SAVED_STRING;
    default: return !arg->is_list && arg->as.tensor->is_number ? SAVED_NUMBER : SAVED_TENSOR;
  }
}

static ext_status write_argument(writer *out, const ext_arg *arg) {
  write_text(out, arg->name);
  write_word(out, kind_of(arg));
  write_word(out, arg->is_list ? arg->count : SAVED_SINGLE);
  for (int64_t k = 0; k < count_of(arg); k++) {
    const param_value *value = &arg_values(arg)[k];
    if (arg->kind == EXT_ARG_TENSOR) {
      EXT_TRY(write_tensor(out, value->tensor));
    } else if (arg->kind == EXT_ARG_STRING) {
      write_text(out, value->string);
    } else {
      write_bytes(out, value, WORD);
    }
  }
  return EXT_OK;
}

/* Writes the whole op. `size` is its saved size, for the header. */
static ext_status write_bound(writer *out, const ext_bound *bound, size_t size) {
  saved_header header = {.version = SAVED_VERSION, .size = (int64_t)size};
  memcpy(header.magic, SAVED_MAGIC, sizeof header.magic);
  write_bytes(out, &header, sizeof header);
  write_text(out, bound->op->library);
  write_text(out, bound->op->name);
  for (int i = 0; i < bound->op->arg_count; i++) {
    if (bound->args[i].name) EXT_TRY(write_argument(out, &bound->args[i]));
  }
  write_word(out, out->bytes ? crc32_of(out->bytes, out->size) : 0);
  return EXT_OK;
}

size_t ext_bound_saved_size(const ext_bound *bound) {
  if (!bound) return error_null(__func__, "the bound op"), 0;
  writer counter = {NULL, 0};
  write_bound(&counter, bound, 0);
  return counter.size;
}

ext_status ext_bound_save(const ext_bound *bound, void *bytes, size_t capacity) {
  if (!bound || !bytes) return error_null(__func__, bound ? "bytes" : "the bound op");
  size_t size = ext_bound_saved_size(bound);
  if (capacity < size) {
    return ext_fail(EXT_INVALID_ARGUMENT, "%s: saving takes %zu bytes, but there is room for %zu",
                    bound->op->name, size, capacity);
  }
  return write_bound(&(writer){bytes, 0}, bound, size) == EXT_OK ? EXT_OK
                                                                 : bound_prefix_error(bound);
}
