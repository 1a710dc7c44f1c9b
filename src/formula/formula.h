/* The formula compiler. It turns the ops of a .op file (docs/formulas.md) into programs for the row
 * layer (ext_tensor/rows.h), and needs nothing but the C library. compile.c takes each op through
 * these steps:
 *
 *   step            what it does                                                   declared in
 *   scan, parse     the text becomes a signature and a syntax tree                 syntax.h
 *   lower           the tree becomes a graph, in which equal terms are one node    graph.h
 *   index_checks    finds the conditions under which each x[t] needs t in range    graph.h
 *   differentiate   reverse mode adds the gradient's nodes to that graph           graph.h
 *   directions      decides what the forward saves, and what the gradient reads    program.h
 *   plan            assigns the nodes of each of those two to stages               program.h
 *   print_*         writes the stages, the declarations and the GPU's kernel list  program.h
 *
 * For `y = x * rsqrt(mean(x * x) + eps)`, the forward comes out as:
 *
 *   pass 0         the terms of sum(x * x)
 *   row stage 1    r = rsqrt(that sum / H + eps)
 *   pass 1         y = x * r
 *
 * To add a function to the language, add a line to the table in primitives.c. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

/* Limits, which docs/formulas.md repeats. */
enum {
  MAX_FILE_BYTES = 1 << 20,
  MAX_OPS = 64,
  MAX_HELPERS = 256,
  MAX_HELPER_PARAMS = 16,
  MAX_NAME_LENGTH = 64,
  MAX_NESTING = 200,     /* of parentheses, calls, signs and `?:` in one expression */
  MAX_OPERATIONS = 2000, /* in an op, once helpers are expanded and equal terms are shared */
  MAX_EXPANSION = 50000, /* steps of that expansion */
  MAX_DRAWS = 16,        /* of `uniform` */

  /* These repeat the runtime's limits, as the compiler includes none of its headers. */
  MAX_PARAMS = 32,
  MAX_TYPE_VARIABLES = 8,
  MAX_VALUES = 160,
  MAX_PASSES = 8,
};

/* The open files to which the compiler writes. */
typedef struct formula_outputs {
  FILE *stages;            /* a header, which the other two include */
  FILE *c, *cuda;          /* the declarations with the CPU's kernels, and the GPU's kernels */
  const char *stages_name; /* as #include should spell it */
  FILE *errors;
} formula_outputs;

/* Compiles `size` bytes of text. Returns false after a mistake in it, which it has described in
 * `errors`; the other outputs are then of no use. `path` is only for messages. */
bool formula_compile(const char *path, const char *text, size_t size, formula_outputs outputs);
