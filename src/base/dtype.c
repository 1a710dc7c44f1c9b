/* The table of dtypes, and their names. */
#include "base/dtype.h"

#include <ext_tensor/numeric.h>
#include <strings.h>

#define TRAITS(constant, name, type, family, ...) \
  [constant] = {name, sizeof(type), FAMILY_##family},
const dtype_traits dtype_table[DTYPE_END] = {[EXT_NO_DTYPE] = {.name = "invalid"},
                                             EXT_DTYPES_(TRAITS)};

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

ext_status dtype_check_castable(ext_dtype dtype) {
  if (dtype_table[dtype].family != FAMILY_PACKED) return EXT_OK;
  return ext_fail(EXT_WRONG_TYPE,
                  "%s packs two values into each element, so it can be copied but not cast; "
                  "pack or unpack it in a kernel",
                  dtype_table[dtype].name);
}

ext_dtype dtype_widest(dtype_set set) {
  ext_dtype widest = EXT_NO_DTYPE;
  for (ext_dtype dtype = EXT_BOOL; dtype_is_valid(dtype); dtype++) {
    bool is_ordinary = dtype_table[dtype].family <= FAMILY_COMPLEX; /* listed from narrow to wide */
    if (set & dtype_bit(dtype) && (is_ordinary || !widest)) widest = dtype;
  }
  return widest;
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
