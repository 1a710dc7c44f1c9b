/* The tokenizer for declarations. It reads the names, numbers and punctuation ("marks") of one
 * field, such as `.inputs`, and words errors so that they point to a column of it. */
#pragma once

#include <ext_tensor.h>

typedef struct scanner {
  const char *field, *text, *at;
  const char *taken; /* the start of the latest word or mark */
  char *names;       /* where the next name is copied to, so that it has its own NUL */
} scanner;

/* Each skips white space first, and takes nothing if it gives false or NULL. */
bool scan_at_end(scanner *s);
bool scan_mark(scanner *s, const char *mark);
bool scan_keyword(scanner *s, const char *keyword);
bool scan_integer(scanner *s, int64_t *value);
bool scan_real(scanner *s, double *value);
const char *scan_name(scanner *s);
const char *scan_quoted(scanner *s);

/* Takes the number that is next, whatever follows it. */
double scan_leading_real(scanner *s);

/* A kept copy of the text from `start` up to here. */
const char *scan_keep(scanner *s, const char *start);

/* Goes back to what was taken last, to fail there. */
const scanner *scan_back(scanner *s);

/* Fails with the field, and the column of what comes next. */
ext_status scan_fail(const scanner *s, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
ext_status scan_expect(scanner *s, const char *mark);
