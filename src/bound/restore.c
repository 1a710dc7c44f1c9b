/* Reads a saved bound op; see format.h. The checksum only detects accidents, since anyone can
 * compute one. So every length and value is checked as it is read, and the arguments then go
 * through the same checks as in ext_bind. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/crc32.h"
#include "bound/bound.h"
#include "bound/format.h"

/* A cursor in the bytes, and the arguments read so far. */
typedef struct reader {
  const char *at, *end;
  int arg_count;
  ext_arg args[MAX_PARAMS]; /* their tensors and strings point into the bytes */
} reader;

static ext_status malformed(const char *problem) {
  ext_fail(EXT_INVALID_ARGUMENT, "the bytes are malformed: %s", problem);
  return EXT_INVALID_ARGUMENT; /* a constant, so that the static analyzer sees a failure */
}

static ext_status skip(reader *in, size_t size) {
  if (size > (size_t)(in->end - in->at)) return malformed("a value runs past the end");
  in->at += size;
  return EXT_OK;
}

static ext_status read_word(reader *in, int64_t *word) {
  EXT_TRY(skip(in, WORD));
  memcpy(word, in->at - WORD, WORD);
  return EXT_OK;
}

static ext_status read_text(reader *in, const char **text) {
  *text = in->at;
  return skip(in, strnlen(in->at, (size_t)(in->end - in->at)) + 1);
}

/* Reads a tensor as a view of the bytes, whose elements may be misaligned. */
static ext_status read_view(reader *in, ext_tensor *view) {
  const char *name;
  int64_t ndim, shape[EXT_MAX_NDIM];
  EXT_TRY(read_text(in, &name));
  ext_dtype dtype = ext_dtype_from_name(name);
  if (!dtype) return ext_last_status();
  EXT_TRY(read_word(in, &ndim));
  if (ndim < 0 || ndim > EXT_MAX_NDIM) return malformed("a rank is out of range");
  for (int d = 0; d < ndim; d++) EXT_TRY(read_word(in, &shape[d]));
  EXT_TRY(ext_host_wrap(view, ext_cpu(), dtype, (int)ndim, shape, NULL, (void *)in->at));
  return skip(in, tensor_bytes(view));
}

static bool can_be_number(const ext_tensor *tensor) {
  return tensor->ndim == 0 && (tensor->dtype == EXT_INT64 || tensor->dtype == EXT_UINT64 ||
                               tensor->dtype == EXT_FLOAT64 || tensor->dtype == EXT_COMPLEX128);
}

static ext_status read_tensor(reader *in, bool is_number, param_value *value) {
  ext_tensor view;
  EXT_TRY(read_view(in, &view));
  if (is_number && !can_be_number(&view)) return malformed("a number has a wrong dtype or rank");
  /* The op's checks read a number's value, so it is copied to aligned memory. */
  ext_tensor *tensor = is_number ? ext_tensor_copy_to(&view, ext_cpu()) : tensor_new_handle(&view);
  if (!tensor) return ext_last_status();
  tensor->is_number = is_number;
  value->tensor = tensor;
  return EXT_OK;
}

static ext_status read_argument(reader *in) {
  static const ext_arg_kind kinds[] = {[SAVED_TENSOR] = EXT_ARG_TENSOR,
                                       [SAVED_INT] = EXT_ARG_INT,
                                       [SAVED_FLOAT] = EXT_ARG_FLOAT,
                                       [SAVED_STRING] = EXT_ARG_STRING,
                                       [SAVED_NUMBER] = EXT_ARG_TENSOR};
  const char *name;
  int64_t kind, length;
  EXT_TRY(read_text(in, &name));
  EXT_TRY(read_word(in, &kind));
  EXT_TRY(read_word(in, &length));
  if (in->arg_count == MAX_PARAMS) return malformed("there are too many arguments");
  if (kind < 0 || kind > SAVED_NUMBER) return malformed("an argument is of no known kind");
  if (length < SAVED_SINGLE || length > (kind == SAVED_NUMBER ? SAVED_SINGLE : MAX_LIST_LENGTH))
    return malformed("a list's length is out of range");

  bool is_list = length != SAVED_SINGLE;
  ext_arg *arg = &in->args[in->arg_count];
  param_value *values = is_list ? calloc((size_t)length + 1, sizeof *values) : (void *)&arg->as;
  if (!values) return error_no_memory((size_t)length * sizeof *values);
  *arg = (ext_arg){name, kinds[kind], is_list, is_list ? length : 1, {NULL}};
  if (is_list) arg->as.list = values;
  in->arg_count++;
  for (int64_t k = 0; k < (is_list ? length : 1); k++) {
    EXT_TRY(arg->kind == EXT_ARG_TENSOR   ? read_tensor(in, kind == SAVED_NUMBER, &values[k])
            : arg->kind == EXT_ARG_STRING ? read_text(in, &values[k].string)
                                          : read_word(in, &values[k].integer));
  }
  return EXT_OK;
}

static void free_arguments(const reader *in) {
  for (const ext_arg *arg = in->args; arg < in->args + in->arg_count; arg++) {
    for (int64_t k = 0; arg->kind == EXT_ARG_TENSOR && k < count_of(arg); k++)
      ext_tensor_release((ext_tensor *)arg_values(arg)[k].tensor);
    if (arg->is_list) free((void *)arg->as.list);
  }
}

/* Checks the header and the checksum. The version is checked last, so that a damaged one is not
 * reported as a newer version. */
static ext_status check_header_and_checksum(const char *bytes, size_t size) {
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

static ext_status restore(reader *in, ext_place place, ext_bound **bound) {
  const char *library_name, *op_name;
  EXT_TRY(read_text(in, &library_name));
  EXT_TRY(read_text(in, &op_name));
  const ext_library *library = ext_host_library(library_name);
  if (!library) {
    return ext_fail(EXT_RUNTIME_ERROR,
                    "it is the op '%.200s' of the library '%.200s', which is not loaded", op_name,
                    library_name);
  }
  const ext_op *op = ext_library_find(library, op_name);
  if (!op) return ext_last_status();
  EXT_TRY(op_check_unambiguous(op));
  while (in->at < in->end) EXT_TRY(read_argument(in));
  *bound = bound_make(op, in->arg_count, in->args, &place);
  return *bound ? EXT_OK : ext_last_status();
}

ext_bound *ext_bound_restore(const void *bytes, size_t size, ext_place place) {
  if (!bytes) return error_null(__func__, "bytes"), NULL;
  ext_bound *bound = NULL;
  if (check_header_and_checksum(bytes, size) == EXT_OK) {
    reader in = {.at = (const char *)bytes + sizeof(saved_header),
                 .end = (const char *)bytes + size - WORD};
    restore(&in, place, &bound);
    free_arguments(&in);
  }
  if (!bound) error_prefix("can't restore a bound op");
  return bound;
}
