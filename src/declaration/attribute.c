/* Converts a value to what an attribute holds, be it a declared default or a call's argument. The
 * messages start with a verb, as the caller puts the attribute's name in front. */
#include <inttypes.h>
#include <strings.h>

#include "declaration/op.h"

static const char *const given_kinds[] = {"a tensor", "an int", "a float", "a string"};
static const char *const declared_kinds[] = {
    [PARAM_INPUT] = "a tensor",  [PARAM_BOOL] = "a bool",     [PARAM_INT] = "an int",
    [PARAM_FLOAT] = "a float",   [PARAM_STRING] = "a string", [PARAM_DTYPE] = "a dtype",
    [PARAM_CHOICE] = "a string",
};

static ext_status convert_choice(const param *attribute, param_value *value) {
  const char *given = value->string;
  for (int i = 0; i < attribute->choice_count; i++) {
    const char *name = attribute->choices[i].name;
    if ((*given ^ *name) & ~('a' ^ 'A')) continue; /* a quick test of the first letter */
    if (same_name(given, name) || strcasecmp(given, name) == 0) {
      value->integer = attribute->choices[i].position;
      return EXT_OK;
    }
  }
  ext_text choices = {""};
  for (int i = 0; i < attribute->choice_count; i++) {
    text_append(&choices, "%s%s",
                i == 0                            ? ""
                : i + 1 < attribute->choice_count ? ", "
                                                  : " or ",
                attribute->choices[i].name);
  }
  return ext_fail(EXT_INVALID_ARGUMENT, "is '%.64s', but must be %s", value->string, choices.chars);
}

ext_status param_refuse_kind(const param *p, ext_arg_kind kind) {
  return ext_fail(EXT_WRONG_TYPE, "is %s, but must be %s", given_kinds[kind],
                  declared_kinds[p->kind]);
}

ext_status attribute_convert(const param *attribute, ext_arg_kind kind, param_value *value) {
  bool is_int = kind == EXT_ARG_INT, is_string = kind == EXT_ARG_STRING;
  if (is_string && !value->string) return ext_fail(EXT_INVALID_ARGUMENT, "is NULL");
  switch (attribute->kind) {
    case PARAM_BOOL:
      if (is_int) value->integer = value->integer != 0;
      return is_int ? EXT_OK : param_refuse_kind(attribute, kind);
    case PARAM_INT: return is_int ? EXT_OK : param_refuse_kind(attribute, kind);
    case PARAM_FLOAT:
      if (is_int) value->real = (double)value->integer;
      return is_int || kind == EXT_ARG_FLOAT ? EXT_OK : param_refuse_kind(attribute, kind);
    case PARAM_STRING: return is_string ? EXT_OK : param_refuse_kind(attribute, kind);
    case PARAM_CHOICE:
      return is_string ? convert_choice(attribute, value) : param_refuse_kind(attribute, kind);
    default:
      if (!is_int && !is_string) return param_refuse_kind(attribute, kind);
      if (is_string) value->integer = ext_dtype_from_name(value->string);
      if (dtype_is_valid(value->integer)) return EXT_OK;
      return is_string
                 ? ext_fail(EXT_WRONG_TYPE, "%s", ext_last_error())
                 : ext_fail(EXT_WRONG_TYPE, "is %" PRId64 ", which is not a dtype", value->integer);
  }
}
