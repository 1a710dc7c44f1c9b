/* Reads a saved bound op. A checksum is no proof of good intent, so nothing read is trusted. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/crc32.h"
#include "bound/bound.h"
#include "bound/format.h"

typedef struct reader {
  const char *at, *end;
  int arg_count;
  ext_arg args[MAX_PARAMS]; /* their tensors and strings point into the bytes */
} reader;

static ext_status malformed(const char *problem) {
  ext_fail(EXT_INVALID_ARGUMENT, "the bytes are malformed: %s", problem);
  return EXT_INVALID_ARGUMENT; /* spelt out for the static analyzer */
}

static ext_status skip(reader *r, size_t size) {
  if (size > (size_t)(r->end - r->at)) return malformed("a value runs past the end");
  r->at += size;
  return EXT_OK;
}

static ext_status take_word(reader *r, int64_t *word) {
  EXT_TRY(skip(r, WORD));
  memcpy(word, r->at - WORD, WORD);
  return EXT_OK;
}

static ext_status take_text(reader *r, const char **text) {
  *text = r->at;
  return skip(r, strnlen(r->at, (size_t)(r->end - r->at)) + 1);
}

static ext_status take_view(reader *r, ext_tensor *view) {
  const char *name;
  int64_t ndim, shape[EXT_MAX_NDIM];
  EXT_TRY(take_text(r, &name));
  ext_dtype dtype = ext_dtype_from_name(name);
  if (!dtype) return ext_last_status();
  EXT_TRY(take_word(r, &ndim));
  if (ndim < 0 || ndim > EXT_MAX_NDIM) return malformed("a rank is out of range");
  for (int d = 0; d < ndim; d++) EXT_TRY(take_word(r, &shape[d]));
  EXT_TRY(ext_host_wrap(view, ext_cpu(), dtype, (int)ndim, shape, NULL, (void *)r->at));
  return skip(r, tensor_bytes(view));
}

static bool can_be_number(const ext_tensor *tensor) {
  return tensor->ndim == 0 && (tensor->dtype == EXT_INT64 || tensor->dtype == EXT_UINT64 ||
                               tensor->dtype == EXT_FLOAT64 || tensor->dtype == EXT_COMPLEX128);
}

static ext_status take_tensor(reader *r, bool is_number, param_value *value) {
  ext_tensor view;
  EXT_TRY(take_view(r, &view));
  if (is_number && !can_be_number(&view)) return malformed("a number has a wrong dtype or rank");
  /* The checks read a number, so it must be aligned. */
  ext_tensor *tensor = is_number ? ext_tensor_copy_to(&view, ext_cpu()) : tensor_new_handle(&view);
  if (!tensor) return ext_last_status();
  tensor->is_number = is_number;
  value->tensor = tensor;
  return EXT_OK;
}

static ext_status take_argument(reader *r) {
  static const ext_arg_kind kinds[] = {[SAVED_TENSOR] = EXT_ARG_TENSOR,
                                       [SAVED_INT] = EXT_ARG_INT,
                                       [SAVED_FLOAT] = EXT_ARG_FLOAT,
                                       [SAVED_STRING] = EXT_ARG_STRING,
                                       [SAVED_NUMBER] = EXT_ARG_TENSOR};
  const char *name;
  int64_t kind, length;
  EXT_TRY(take_text(r, &name));
  EXT_TRY(take_word(r, &kind));
  EXT_TRY(take_word(r, &length));
  if (r->arg_count == MAX_PARAMS) return malformed("there are too many arguments");
  if (kind < 0 || kind > SAVED_NUMBER) return malformed("an argument is of no known kind");
  if (length < SAVED_SINGLE || length > (kind == SAVED_NUMBER ? SAVED_SINGLE : MAX_LIST_LENGTH))
    return malformed("a list's length is out of range");

  bool is_list = length != SAVED_SINGLE;
  ext_arg *arg = &r->args[r->arg_count];
  param_value *values = is_list ? calloc((size_t)length + 1, sizeof *values) : (void *)&arg->as;
  if (!values) return error_no_memory((size_t)length * sizeof *values);
  *arg = (ext_arg){name, kinds[kind], is_list, is_list ? length : 1, {NULL}};
  if (is_list) arg->as.list = values;
  r->arg_count++;
  for (int64_t k = 0; k < (is_list ? length : 1); k++) {
    EXT_TRY(arg->kind == EXT_ARG_TENSOR   ? take_tensor(r, kind == SAVED_NUMBER, &values[k])
            : arg->kind == EXT_ARG_STRING ? take_text(r, &values[k].string)
                                          : take_word(r, &values[k].integer));
  }
  return EXT_OK;
}

static void free_arguments(const reader *r) {
  for (const ext_arg *arg = r->args; arg < r->args + r->arg_count; arg++) {
    for (int64_t k = 0; arg->kind == EXT_ARG_TENSOR && k < count_of(arg); k++)
      ext_tensor_release((ext_tensor *)values_of(arg)[k].tensor);
    if (arg->is_list) free((void *)arg->as.list);
  }
}

/* The version comes last, so that damage to it is not taken for a newer one. */
static ext_status check_envelope(const char *bytes, size_t size) {
  saved_header header;
  int64_t checksum;
  if (memcmp(bytes, SAVED_MAGIC, size < WORD ? size : WORD) != 0)
    return ext_fail(EXT_INVALID_ARGUMENT, "the bytes don't start with " SAVED_MAGIC);
  if (size < sizeof header + WORD)
    return ext_fail(EXT_INVALID_ARGUMENT, "the bytes are truncated: there are only %zu", size);
  memcpy(&header, bytes, sizeof header);
  if ((uint64_t)header.size != size) {
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "the bytes %s: there are %zu, but their header says %" PRIu64,
                    (uint64_t)header.size > size ? "are truncated" : "go on past the op's end",
                    size, (uint64_t)header.size);
  }
  memcpy(&checksum, bytes + size - WORD, WORD);
  if (checksum != crc32_of(bytes, size - WORD))
    return ext_fail(EXT_INVALID_ARGUMENT, "the bytes are damaged: their checksum does not match");
  if (header.version <= SAVED_VERSION)
    return header.version < 1 ? malformed("the version is below 1") : EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT,
                  "it has format version %" PRId64
                  ", which is newer than the %d of ext_tensor " EXT_VERSION "; upgrade ext_tensor",
                  header.version, SAVED_VERSION);
}

static ext_status restore(reader *r, ext_place place, ext_bound **bound) {
  const char *library_name, *op_name;
  EXT_TRY(take_text(r, &library_name));
  EXT_TRY(take_text(r, &op_name));
  const ext_library *library = ext_host_library(library_name);
  if (!library) {
    return ext_fail(EXT_RUNTIME_ERROR,
                    "it is the op '%.200s' of the library '%.200s', which is not loaded", op_name,
                    library_name);
  }
  const ext_op *op = ext_library_find(library, op_name);
  if (!op) return ext_last_status();
  EXT_TRY(op_check_unambiguous(op));
  while (r->at < r->end) EXT_TRY(take_argument(r));
  *bound = bound_make(op, r->arg_count, r->args, &place);
  return *bound ? EXT_OK : ext_last_status();
}

ext_bound *ext_bound_restore(const void *bytes, size_t size, ext_place place) {
  if (!bytes) return error_null(__func__, "bytes"), NULL;
  ext_bound *bound = NULL;
  if (check_envelope(bytes, size) == EXT_OK) {
    reader r = {.at = (const char *)bytes + sizeof(saved_header),
                .end = (const char *)bytes + size - WORD};
    restore(&r, place, &bound);
    free_arguments(&r);
  }
  if (!bound) error_prefix("can't restore a bound op");
  return bound;
}
