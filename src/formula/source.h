/* The text that is being compiled, its memory, and the one way out on a mistake. */
#pragma once

#include <setjmp.h>

#include "formula.h"

typedef struct source {
  const char *path, *text, *end;
  FILE *errors;
  jmp_buf on_mistake;
  struct allocation *allocations;
} source;

/* Describes a mistake at a place in the text, and jumps to `on_mistake`. */
_Noreturn void fail(source *s, const char *at, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Zeroed memory, which lasts until source_free. */
void *allocate(source *s, size_t bytes);
void source_free(source *s);

#define NEW(s, type, count) ((type *)allocate(s, sizeof(type) * (size_t)(count)))

/* As sprintf, into such memory. */
char *text_of(source *s, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The fewest digits that read back as the number. */
const char *shortest_text(source *s, double number);

/* Finds the name that a misspelt one probably meant. Start with `wanted` alone set. */
typedef struct guess {
  const char *wanted, *best;
  int distance;
} guess;

void guess_consider(guess *g, const char *name);

/* "did you mean 'x'?", or else `otherwise`. */
const char *guess_remedy(source *s, const guess *g, const char *otherwise);
