/* The tokenizer of scanner.h. */
#include "declaration/scanner.h"

#include <ctype.h>
#include <errno.h>
#include <locale.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

static bool is_name_char(char c) { return isalnum((unsigned char)c) || c == '_'; }

static bool take_until(scanner *s, const char *end) {
  s->taken = s->at;
  s->at = end;
  return true;
}

bool scan_at_end(scanner *s) {
  while (isspace((unsigned char)*s->at)) s->at++;
  return *s->at == '\0';
}

bool scan_mark(scanner *s, const char *mark) {
  if (scan_at_end(s) || strncmp(s->at, mark, strlen(mark)) != 0) return false;
  return take_until(s, s->at + strlen(mark));
}

bool scan_keyword(scanner *s, const char *keyword) {
  scanner before = *s;
  if (scan_mark(s, keyword) && !is_name_char(*s->at)) return true;
  *s = before;
  return false;
}

bool scan_integer(scanner *s, int64_t *value) {
  if (scan_at_end(s)) return false;
  char *end;
  errno = 0;
  *value = strtoll(s->at, &end, 10);
  return end != s->at && !errno && *end != '.' && !is_name_char(*end) && take_until(s, end);
}

double scan_leading_real(scanner *s) {
  /* The host's locale may spell the point as a comma. */
  locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
  char *end;
  double value = strtod_l(s->at, &end, plain);
  freelocale(plain);
  take_until(s, end);
  return value;
}

bool scan_real(scanner *s, double *value) {
  if (scan_at_end(s)) return false;
  scanner after = *s;
  *value = scan_leading_real(&after);
  return after.at != s->at && !is_name_char(*after.at) && take_until(s, after.at);
}

const char *scan_keep(scanner *s, const char *start) {
  size_t length = (size_t)(s->at - start);
  char *kept = memcpy(s->names, start, length);
  kept[length] = '\0';
  s->names += length + 1;
  return kept;
}

const char *scan_name(scanner *s) {
  if (scan_at_end(s) || !is_name_char(*s->at) || isdigit((unsigned char)*s->at)) return NULL;
  s->taken = s->at;
  while (is_name_char(*s->at)) s->at++;
  return scan_keep(s, s->taken);
}

const char *scan_quoted(scanner *s) {
  if (scan_at_end(s) || *s->at != '\'' || !strchr(s->at + 1, '\'')) return NULL;
  take_until(s, strchr(s->at + 1, '\''));
  const char *kept = scan_keep(s, s->taken + 1);
  s->at++;
  return kept;
}

const scanner *scan_back(scanner *s) {
  s->at = s->taken;
  return s;
}

static int column_of_next(scanner s) {
  scan_at_end(&s);
  int column = 1;
  for (const char *c = s.text; c < s.at; c++) column += (*c & 0xc0) != 0x80; /* in UTF-8 */
  return column;
}

ext_status scan_fail(const scanner *s, const char *format, ...) {
  ext_text problem;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(problem.chars, sizeof problem.chars, format, arguments);
  va_end(arguments);
  return ext_fail(EXT_RUNTIME_ERROR, ".%s, at column %d of \"%.400s\": %s", s->field,
                  column_of_next(*s), s->text, problem.chars);
}

ext_status scan_expect(scanner *s, const char *mark) {
  return scan_mark(s, mark) ? EXT_OK : scan_fail(s, "expected '%s'", mark);
}
