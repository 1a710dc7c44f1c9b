/* What the library knows about each dtype, in one table. */
#pragma once

#include "base/error.h"

enum { DTYPE_END = EXT_COMPLEX128 + 1 };

typedef enum dtype_family {
  FAMILY_BOOL,
  FAMILY_INT,
  FAMILY_UINT,
  FAMILY_FLOAT,
  FAMILY_COMPLEX
} dtype_family;

typedef struct dtype_traits {
  const char *name;
  int size;
  dtype_family family;
  uint8_t dlpack_code;
} dtype_traits;

extern const dtype_traits dtype_table[DTYPE_END];

static inline bool dtype_is_valid(int64_t dtype) {
  return dtype > EXT_NO_DTYPE && dtype < DTYPE_END;
}

static inline ext_status dtype_check(ext_dtype dtype) {
  if (dtype_is_valid(dtype)) return EXT_OK;
  ext_fail(EXT_WRONG_TYPE, "%d is not a dtype", (int)dtype);
  return EXT_WRONG_TYPE; /* spelt out for the static analyzer */
}

/* A set has one bit per dtype. */
typedef uint64_t dtype_set;
static inline dtype_set dtype_bit(ext_dtype dtype) { return (dtype_set)1 << dtype; }
#define ALL_DTYPES (((dtype_set)1 << DTYPE_END) - 2)

ext_text text_of_dtypes(dtype_set set); /* "int32 or int64" */
