/* What every step of the compiler shares: the text, error messages, and memory.
 *
 * The first mistake ends the compilation, by a longjmp. All memory belongs to the `source` (an
 * arena), and is freed at the end. So no function returns an error, or frees anything. */
#pragma once

#include <setjmp.h>

#include "formula.h"

typedef struct source {
  const char *path, *text, *end;
  FILE *errors;
  jmp_buf on_mistake;
  struct allocation *allocations;
} source;

/* Prints "path:line:column: message" and the line, for the character `at`, and jumps to
 * `on_mistake`. */
_Noreturn void fail(source *s, const char *at, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Zeroed memory, which lasts until source_free. */
void *allocate(source *s, size_t bytes);
void source_free(source *s);

#define NEW(s, type, count) ((type *)allocate(s, sizeof(type) * (size_t)(count)))

/* As sprintf, into memory from `allocate`. */
char *format_text(source *s, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The fewest digits that read back as the number. */
const char *shortest_text(source *s, double number);

/* The search for the name that a misspelt one probably meant. Set `wanted` alone, pass each
 * candidate to guess_consider, and then call guess_remedy. */
typedef struct guess {
  const char *wanted, *best;
  int distance;
} guess;

void guess_consider(guess *g, const char *name);

/* "did you mean 'x'?", or else `otherwise`. */
const char *guess_remedy(source *s, const guess *g, const char *otherwise);
