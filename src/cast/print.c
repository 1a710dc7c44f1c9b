/* ext_tensor_print. It is in this folder as it reads elements of any dtype, by casting them. */
#include <ext_tensor/detail/convert.h>
#include <inttypes.h>

#include "base/dtype.h"
#include "base/error.h"
#include "tensor/tensor.h"

enum { SHOWN = 16 };

/* A copy on the CPU of a corner of the tensor that starts with its first SHOWN values. */
static ext_tensor *leading_values(const ext_tensor *tensor) {
  ext_tensor corner;
  tensor_assign(&corner, tensor);
  corner.size = 1;
  for (int d = corner.ndim - 1; d >= 0; d--) {
    corner.shape[d] = ext_min(corner.shape[d], ext_ceil_div(SHOWN, ext_max(corner.size, 1)));
    corner.size *= corner.shape[d];
  }
  return ext_tensor_copy_to(&corner, ext_cpu());
}

static void print_element(FILE *file, ext_dtype dtype, const void *element) {
  const dtype_family family = dtype_table[dtype].family;
  double parts[2] = {0};
  if (family != FAMILY_PACKED) ext_cast_element_(EXT_COMPLEX128, parts, dtype, element);
  switch (family) {
    case FAMILY_PACKED: fprintf(file, "0x%02x", *(const uint8_t *)element); break;
    case FAMILY_BOOL: fputs(parts[0] != 0 ? "true" : "false", file); break;
    case FAMILY_INT: fprintf(file, "%" PRId64, ext_load_integer_(dtype, element)); break;
    case FAMILY_UINT: fprintf(file, "%" PRIu64, (uint64_t)ext_load_integer_(dtype, element)); break;
    case FAMILY_SCALE:
    case FAMILY_FLOAT: fprintf(file, "%g", parts[0]); break;
    case FAMILY_COMPLEX: fprintf(file, "%g%+gi", parts[0], parts[1]); break;
  }
}

ext_status ext_tensor_print(const ext_tensor *tensor, FILE *file) {
  if (!tensor || !file) return error_null(__func__, tensor ? "the file" : "the tensor");
  ext_tensor *values = tensor->data ? leading_values(tensor) : NULL;
  if (tensor->data && !values) return ext_last_status();

  fprintf(file, "%s%s on %s:", ext_dtype_name(tensor->dtype), ext_shape_text(tensor).chars,
          text_of_place(tensor->place).chars);
  for (int64_t i = 0; values && i < ext_min(tensor->size, SHOWN); i++) {
    fputc(' ', file);
    print_element(file, values->dtype, values->data + i * dtype_table[values->dtype].size);
  }
  fputs(!values ? " not allocated\n" : tensor->size > SHOWN ? " ...\n" : "\n", file);
  ext_tensor_release(values);
  return ferror(file) ? ext_fail(EXT_RUNTIME_ERROR, "%s: can't write to the file", __func__)
                      : EXT_OK;
}
