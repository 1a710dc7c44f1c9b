/* The arena, error messages and spelling suggestions of source.h. */
#include "source.h"

#include <ctype.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

struct allocation {
  struct allocation *next;
  max_align_t memory[];
};

void *allocate(source *s, size_t bytes) {
  struct allocation *block = calloc(1, sizeof *block + bytes);
  if (!block) fail(s, s->text, "there is not enough memory to compile this file");
  block->next = s->allocations;
  s->allocations = block;
  return block->memory;
}

void source_free(source *s) {
  while (s->allocations) {
    struct allocation *next = s->allocations->next;
    free(s->allocations);
    s->allocations = next;
  }
}

char *format_text(source *s, const char *format, ...) {
  va_list args;
  va_start(args, format);
  size_t size = (size_t)vsnprintf(NULL, 0, format, args) + 1;
  va_end(args);
  char *text = allocate(s, size);
  va_start(args, format);
  vsnprintf(text, size, format, args);
  va_end(args);
  return text;
}

static bool starts_character(char byte) { return (byte & 0xc0) != 0x80; } /* in UTF-8 */

/* Prints the line, or the part of a long one that is around `at`, with a caret under `at`. */
static void show_line(const source *s, const char *line, const char *at) {
  enum { CONTEXT = 80 };
  const char *from = at - line > CONTEXT ? at - CONTEXT : line;
  while (from < at && !starts_character(*from)) from++;
  fputs("  ", s->errors);
  for (const char *c = from; c < s->end && *c != '\n'; c++) {
    if (c - at > CONTEXT && starts_character(*c)) break;
    fputc(iscntrl((unsigned char)*c) ? ' ' : *c, s->errors);
  }
  fputs("\n  ", s->errors);
  for (const char *c = from; c < at; c++) fputs(starts_character(*c) ? " " : "", s->errors);
  fputs("^\n", s->errors);
}

void fail(source *s, const char *at, const char *format, ...) {
  const char *line = s->text;
  int number = 1, column = 1;
  for (const char *c = s->text; c < at; c++) {
    column += starts_character(*c);
    if (*c == '\n') number++, column = 1, line = c + 1;
  }
  fprintf(s->errors, "%s:%d:%d: ", s->path, number, column);
  va_list args;
  va_start(args, format);
  vfprintf(s->errors, format, args);
  va_end(args);
  fputc('\n', s->errors);
  show_line(s, line, at);
  longjmp(s->on_mistake, 1);
}

static int smaller(int a, int b) { return a < b ? a : b; }

/* The Levenshtein distance, ignoring case. `b` has at most MAX_NAME_LENGTH characters. */
static int edits_between(const char *a, const char *b) {
  int length = (int)strlen(b), row[MAX_NAME_LENGTH + 1] = {0};
  for (int j = 0; j <= length; j++) row[j] = j;
  for (; *a; a++) {
    int diagonal = row[0]++;
    for (int j = 1; j <= length; j++) {
      int replaced = diagonal + (tolower((unsigned char)*a) != tolower((unsigned char)b[j - 1]));
      diagonal = row[j];
      row[j] = smaller(replaced, smaller(row[j], row[j - 1]) + 1);
    }
  }
  return row[length];
}

void guess_consider(guess *g, const char *name) {
  int distance = edits_between(g->wanted, name);
  bool is_near = distance <= 2 && 2 * distance < (int)strlen(g->wanted);
  if (is_near && (!g->best || distance < g->distance)) g->best = name, g->distance = distance;
}

const char *guess_remedy(source *s, const guess *g, const char *otherwise) {
  return g->best ? format_text(s, "did you mean '%s'?", g->best) : otherwise;
}

const char *shortest_text(source *s, double number) {
  char text[32];
  for (int digits = 15; digits <= 17; digits++) {
    snprintf(text, sizeof text, "%.*g", digits, number);
    if (strtod(text, NULL) == number) break;
  }
  return format_text(s, "%s", text);
}
