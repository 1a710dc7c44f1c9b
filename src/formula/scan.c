/* The scanner (lexer): it cuts text into names, numbers and punctuators, as C would. */
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "syntax.h"

static bool is_in_name(char c) { return isalnum((unsigned char)c) || c == '_'; }
static bool starts_with(const char *text, const char *start) {
  return strncmp(text, start, strlen(start)) == 0;
}

static const char *end_of_comment(const scanner *s, const char *at) {
  if (at[1] == '/') return at + strcspn(at, "\n");
  const char *close = strstr(at + 2, "*/");
  if (!close) fail(s->source, at, "this comment never ends; close it with */");
  return close + 2;
}

/* Skips spaces and comments, and notes those that could be the next token's doc: comments that
 * start their own lines, with no empty line among or after them. */
static void skip_space(scanner *s) {
  int line_ends = s->rest == s->start; /* since the last token or comment */
  s->comment = NULL;
  for (;;) {
    if (isspace((unsigned char)*s->rest)) {
      line_ends += *s->rest++ == '\n';
      if (line_ends > 1) s->comment = NULL;
    } else if (starts_with(s->rest, "//") || starts_with(s->rest, "/*")) {
      if (!s->comment && line_ends > 0) s->comment = s->rest;
      s->comment_end = s->rest = end_of_comment(s, s->rest);
      line_ends = 0;
    } else {
      return;
    }
  }
}

/* This and scan_punctuator return the end of their token. */
static const char *scan_number(const scanner *s, token *number) {
  char *end, *integer_end;
  number->real = strtod(number->at, &end);
  errno = 0;
  number->integer = strtoll(number->at, &integer_end, tolower(number->at[1]) == 'x' ? 16 : 10);
  number->kind = integer_end == end ? TOKEN_INTEGER : TOKEN_REAL;
  if (number->kind == TOKEN_INTEGER && errno == ERANGE)
    fail(s->source, number->at,
         "this integer does not fit 64 bits; add .0 to make it a real number");
  if (number->kind == TOKEN_INTEGER && number->at[0] == '0' &&
      isdigit((unsigned char)number->at[1]))
    fail(s->source, number->at, "C would read this number as octal; leave out the leading 0");
  if (isinf(number->real))
    fail(s->source, number->at, "this number is too large; for infinity write inf");
  end += number->kind == TOKEN_REAL && tolower(*end) == 'f';
  if (is_in_name(*end) || *end == '.')
    fail(s->source, end, "a number can't go on like this; to multiply, write *");
  return end;
}

static const char *scan_punctuator(const scanner *s) {
  static const char *const long_punctuators[] = {
      "...", "->", "<=", ">=", "==", "!=", "&&", "||", "<<", ">>"};
  const char *at = s->rest;
  for (size_t i = 0; i < sizeof long_punctuators / sizeof *long_punctuators; i++) {
    if (starts_with(at, long_punctuators[i])) return at + strlen(long_punctuators[i]);
  }
  if (starts_with(at, "**")) fail(s->source, at, "there is no ** operator; write pow(a, b)");
  if (strchr("()[]{},;:?=+-*/%<>!~&|^", *at)) return at + 1;
  fail(s->source, at, "this character has no meaning here; %s",
       *at == '#'   ? "a comment starts with //"
       : *at == '.' ? "call a function as sum(x)"
       : *at & 0x80 ? "names and operators are in ASCII"
                    : "a formula has only names, numbers and C's operators");
}

static void advance(scanner *s) {
  s->after_last = s->rest;
  skip_space(s);
  const char *at = s->rest;
  s->next = (token){.kind = TOKEN_END, .at = at};
  if (isdigit((unsigned char)at[*at == '.'])) {
    s->rest = scan_number(s, &s->next);
  } else if (is_in_name(*at)) {
    s->next.kind = TOKEN_NAME;
    while (is_in_name(*s->rest)) s->rest++;
    if (s->rest - at > MAX_NAME_LENGTH)
      fail(s->source, at, "a name may have up to %d characters; shorten this one", MAX_NAME_LENGTH);
  } else if (*at) {
    s->next.kind = TOKEN_PUNCTUATOR;
    s->rest = scan_punctuator(s);
  }
  s->next.text = format_text(s->source, "%.*s", (int)(s->rest - at), at);
}

scanner scanner_of(source *s, const char *text) {
  scanner made = {.source = s, .start = text, .rest = text};
  advance(&made);
  return made;
}

token scan(scanner *s) {
  token taken = s->next;
  advance(s);
  return taken;
}

bool accept(scanner *s, const char *text) {
  if (!same(s->next.text, text)) return false;
  advance(s);
  return true;
}

/* Where to report a missing token. One that is missing at the end of a line is shown there, and not
 * on the next. */
static const char *where_missing(const scanner *s) {
  bool is_on_later_line = memchr(s->after_last, '\n', (size_t)(s->next.at - s->after_last));
  return is_on_later_line && s->after_last != s->start ? s->after_last : s->next.at;
}

void expect(scanner *s, const char *text, const char *remedy) {
  if (!accept(s, text)) fail(s->source, where_missing(s), "expected '%s' %s", text, remedy);
}

token expect_name(scanner *s, const char *what) {
  if (s->next.kind != TOKEN_NAME) fail(s->source, s->next.at, "expected %s", what);
  return scan(s);
}

const char *scan_doc(const scanner *s) {
  if (!s->comment) return "";
  char *doc = NEW(s->source, char, s->comment_end - s->comment + 1), *to = doc;
  for (const char *line = s->comment; line < s->comment_end; line++) {
    const char *end = line + strcspn(line, "\n"), *from = line + strspn(line, " \t");
    line = end = end < s->comment_end ? end : s->comment_end;
    if (end - from >= 2 && starts_with(end - 2, "*/")) end -= 2;
    from += strspn(from, "/*");
    from += *from == ' ';
    while (end > from && isspace((unsigned char)end[-1])) end--;
    while (from < end) *to++ = *from++;
    if (to > doc) *to++ = '\n';
  }
  while (to > doc && to[-1] == '\n') *--to = '\0';
  return doc;
}
