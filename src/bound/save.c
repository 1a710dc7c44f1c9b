#include "base/crc32.h"
#include "bound/bound.h"
#include "bound/format.h"

/* With no bytes, it only counts. */
typedef struct writer {
  char *bytes;
  size_t size;
} writer;

static void put(writer *w, const void *bytes, size_t size) {
  if (w->bytes) memcpy(w->bytes + w->size, bytes, size);
  w->size += size;
}

static void put_word(writer *w, int64_t word) { put(w, &word, WORD); }
static void put_text(writer *w, const char *text) { put(w, text, strlen(text) + 1); }

static ext_status put_tensor(writer *w, const ext_tensor *tensor) {
  put_text(w, ext_dtype_name(tensor->dtype));
  put_word(w, tensor->ndim);
  put(w, tensor->shape, (size_t)tensor->ndim * WORD);
  if (w->bytes) {
    ext_tensor saved;
    EXT_TRY(ext_host_wrap(&saved, ext_cpu(), tensor->dtype, tensor->ndim, tensor->shape, NULL,
                          w->bytes + w->size));
    EXT_TRY(tensor_copy(&saved, tensor));
  }
  w->size += tensor_bytes(tensor);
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

static ext_status put_argument(writer *w, const ext_arg *arg) {
  put_text(w, arg->name);
  put_word(w, kind_of(arg));
  put_word(w, arg->is_list ? arg->count : SAVED_SINGLE);
  for (int64_t k = 0; k < count_of(arg); k++) {
    const param_value *value = &values_of(arg)[k];
    if (arg->kind == EXT_ARG_TENSOR) {
      EXT_TRY(put_tensor(w, value->tensor));
    } else if (arg->kind == EXT_ARG_STRING) {
      put_text(w, value->string);
    } else {
      put(w, value, WORD);
    }
  }
  return EXT_OK;
}

static ext_status put_bound(writer *w, const ext_bound *bound, size_t size) {
  saved_header header = {.version = SAVED_VERSION, .size = (int64_t)size};
  memcpy(header.magic, SAVED_MAGIC, sizeof header.magic);
  put(w, &header, sizeof header);
  put_text(w, bound->op->library);
  put_text(w, bound->op->name);
  for (int i = 0; i < bound->op->arg_count; i++) {
    if (bound->args[i].name) EXT_TRY(put_argument(w, &bound->args[i]));
  }
  put_word(w, w->bytes ? crc32_of(w->bytes, w->size) : 0);
  return EXT_OK;
}

size_t ext_bound_saved_size(const ext_bound *bound) {
  if (!bound) return error_null(__func__, "the bound op"), 0;
  writer counter = {NULL, 0};
  put_bound(&counter, bound, 0);
  return counter.size;
}

ext_status ext_bound_save(const ext_bound *bound, void *bytes, size_t capacity) {
  if (!bound || !bytes) return error_null(__func__, bound ? "bytes" : "the bound op");
  size_t size = ext_bound_saved_size(bound);
  if (capacity < size) {
    return ext_fail(EXT_INVALID_ARGUMENT, "%s: saving takes %zu bytes, but there is room for %zu",
                    bound->op->name, size, capacity);
  }
  return put_bound(&(writer){bytes, 0}, bound, size) == EXT_OK ? EXT_OK : bound_blame(bound);
}
