#include "base/dtype.h"

#include <dlpack/dlpack.h>
#include <strings.h>

const dtype_traits dtype_table[DTYPE_END] = {
    [EXT_NO_DTYPE] = {.name = "invalid"},
    [EXT_BOOL] = {"bool", 1, FAMILY_BOOL, kDLBool},
    [EXT_INT8] = {"int8", 1, FAMILY_INT, kDLInt},
    [EXT_INT16] = {"int16", 2, FAMILY_INT, kDLInt},
    [EXT_INT32] = {"int32", 4, FAMILY_INT, kDLInt},
    [EXT_INT64] = {"int64", 8, FAMILY_INT, kDLInt},
    [EXT_UINT8] = {"uint8", 1, FAMILY_UINT, kDLUInt},
    [EXT_UINT16] = {"uint16", 2, FAMILY_UINT, kDLUInt},
    [EXT_UINT32] = {"uint32", 4, FAMILY_UINT, kDLUInt},
    [EXT_UINT64] = {"uint64", 8, FAMILY_UINT, kDLUInt},
    [EXT_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1, FAMILY_FLOAT, kDLFloat8_e4m3fn},
    [EXT_FLOAT8_E5M2] = {"float8_e5m2", 1, FAMILY_FLOAT, kDLFloat8_e5m2},
    [EXT_FLOAT16] = {"float16", 2, FAMILY_FLOAT, kDLFloat},
    [EXT_BFLOAT16] = {"bfloat16", 2, FAMILY_FLOAT, kDLBfloat},
    [EXT_FLOAT32] = {"float32", 4, FAMILY_FLOAT, kDLFloat},
    [EXT_FLOAT64] = {"float64", 8, FAMILY_FLOAT, kDLFloat},
    [EXT_COMPLEX64] = {"complex64", 8, FAMILY_COMPLEX, kDLComplex},
    [EXT_COMPLEX128] = {"complex128", 16, FAMILY_COMPLEX, kDLComplex},
};

const char *ext_dtype_name(ext_dtype dtype) {
  return dtype_table[dtype_is_valid(dtype) ? dtype : EXT_NO_DTYPE].name;
}

size_t ext_dtype_size(ext_dtype dtype) {
  return dtype_is_valid(dtype) ? (size_t)dtype_table[dtype].size : 0;
}

ext_dtype ext_dtype_from_name(const char *name) {
  if (!name) {
    error_null(__func__, "name");
    return EXT_NO_DTYPE;
  }
  for (ext_dtype dtype = EXT_BOOL; dtype_is_valid(dtype); dtype++) {
    if (strcasecmp(name, dtype_table[dtype].name) == 0) return dtype;
  }
  ext_fail(EXT_WRONG_TYPE, "'%.64s' is not a dtype; use %s", name,
           text_of_dtypes(ALL_DTYPES).chars);
  return EXT_NO_DTYPE;
}

ext_text text_of_dtypes(dtype_set set) {
  ext_text text = {""};
  for (ext_dtype dtype = EXT_BOOL; dtype_is_valid(dtype); dtype++) {
    if (!(set & dtype_bit(dtype))) continue;
    set &= ~dtype_bit(dtype);
    text_append(&text, "%s%s", !text.chars[0] ? "" : set ? ", " : " or ", dtype_table[dtype].name);
  }
  return text;
}
