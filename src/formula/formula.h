/* The formula compiler. It turns the ops of a .op file (docs/formulas.md) into programs for the row
 * layer (ext_tensor/rows.h), and needs nothing but the C library.
 *
 *   scan, parse     the text becomes a signature and a syntax tree for each op    syntax.h
 *   lower           the tree becomes a graph, in which equal terms are one node   graph.h
 *   index_checks    finds the branches on which each x[t] needs its t to be in range
 *   differentiate   reverse mode adds the gradient's nodes to that graph
 *   derive          settles what the gradient reads, and what the forward saves   program.h
 *   plan            deals each direction's nodes out to passes
 *   print           writes the declarations, the stages and the list of GPU kernels
 */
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

  /* These are the runtime's. */
  MAX_PARAMS = 32,
  MAX_TYPE_VARIABLES = 8,
  MAX_VALUES = 160,
  MAX_PASSES = 8,
};

typedef struct formula_outputs {
  FILE *stages;            /* a header, which the other two include */
  FILE *c, *cuda;          /* the declarations with the CPU's kernels, and the GPU's kernels */
  const char *stages_name; /* as #include should spell it */
  FILE *errors;
} formula_outputs;

/* False after a mistake, which it has described. The other outputs are then of no use. `path` is
 * only for messages. */
bool formula_compile(const char *path, const char *text, size_t size, formula_outputs outputs);
