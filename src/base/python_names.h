/* An op's arguments are parameters in Python too, so they can't take its keywords for names. */
#pragma once

#include <stdbool.h>
#include <string.h>

static inline bool is_python_keyword(const char *name) {
  static const char *const keywords[] = {
      "False", "None",     "True",  "and",    "as",   "assert", "async",  "await",    "break",
      "class", "continue", "def",   "del",    "elif", "else",   "except", "finally",  "for",
      "from",  "global",   "if",    "import", "in",   "is",     "lambda", "nonlocal", "not",
      "or",    "pass",     "raise", "return", "try",  "while",  "with",   "yield"};
  for (size_t i = 0; i < sizeof keywords / sizeof *keywords; i++) {
    if (strcmp(name, keywords[i]) == 0) return true;
  }
  return false;
}
