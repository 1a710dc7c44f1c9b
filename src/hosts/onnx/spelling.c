/* Catches misspelt attributes, which would silently leave a default in force. ONNX Runtime can't
 * list a node's attributes, so this asks it for every name that is one typo away from the right
 * one. */
#include <ctype.h>

#include "hosts/onnx/onnx.h"

typedef struct search {
  onnx_source source;
  const ext_op *op;
  const char *name;
} search;

/* Tries the name with `removed` characters, from `at` on, replaced by the first two of `put`. */
static ext_status try_typo(const search *s, int at, int removed, const char *put) {
  ext_text slip;
  snprintf(slip.chars, sizeof slip.chars, "%.*s%.2s%s", at, s->name, put, s->name + at + removed);
  if (!onnx_has_attribute(s->source, slip.chars)) return EXT_OK;
  for (int i = s->op->input_count; i < s->op->arg_count; i++) {
    if (same_name(s->op->params[i].name, slip.chars)) return EXT_OK;
  }
  return ext_fail(EXT_WRONG_TYPE, "no attribute is named '%s'; is it %s?", slip.chars, s->name);
}

ext_status onnx_check_spelling(onnx_source source, const ext_op *op, const char *name) {
  static const char letters[] = "abcdefghijklmnopqrstuvwxyz_";
  const search s = {source, op, name};
  for (int at = 0, length = (int)strlen(name); at <= length; at++) {
    for (const char *letter = letters; *letter; letter++) {
      EXT_TRY(try_typo(&s, at, 0, (char[]){*letter, 0}));
      if (at < length) EXT_TRY(try_typo(&s, at, 1, (char[]){*letter, 0}));
    }
    if (at == length) break;
    EXT_TRY(try_typo(&s, at, 1, ""));
    EXT_TRY(try_typo(&s, at, 1, (char[]){(char)toupper(name[at]), 0}));
    if (at + 1 < length) EXT_TRY(try_typo(&s, at, 2, (char[]){name[at + 1], name[at]}));
  }
  return EXT_OK;
}
