/* What the runtime knows about each dtype, and sets of dtypes. It all comes from the list in
 * ext_tensor/detail/dtypes.h. */
#pragma once

#include "base/error.h"

enum { DTYPE_END = EXT_DTYPE_END_ };

/* The list of dtypes says what each of these means. Code relies on their order: the families up to
 * FAMILY_FLOAT are the real numbers, and the last two are only for storing values. */
typedef enum dtype_family {
  FAMILY_BOOL,
  FAMILY_INT,
  FAMILY_UINT,
  FAMILY_FLOAT,
  FAMILY_COMPLEX,
  FAMILY_SCALE,
  FAMILY_PACKED,
} dtype_family;

typedef struct dtype_traits {
  const char *name;
  int size; /* of an element, in bytes */
  dtype_family family;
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

/* Fails for a packed dtype, whose element is no single number, so can't be cast to or from one. */
ext_status dtype_check_castable(ext_dtype dtype);

/* A set has one bit per dtype. */
typedef uint64_t dtype_set;
static inline dtype_set dtype_bit(ext_dtype dtype) { return (dtype_set)1 << dtype; }
#define ALL_DTYPES (((dtype_set)1 << DTYPE_END) - 2)

/* The dtype of a set that best holds a plain number: complex before float before integer, and the
 * widest of those. A scale or a packed dtype is chosen only if there is no other. */
ext_dtype dtype_widest(dtype_set set);

ext_text text_of_dtypes(dtype_set set); /* "int32 or int64" */
