/* The compiler's back end: from the graph to programs for the row layer, and their text.
 *
 * An op has up to two *directions*, its forward and its gradient. They share one graph, and each
 * becomes a program and a declared op of its own. */
#pragma once

#include "graph.h"

/* ---- directions.c ---- */

/* What a direction computes. */
typedef struct direction {
  const char *name;
  bool is_gradient;
  node *results[MAX_PARAMS]; /* by param: an output's value, or an input's gradient */
  node **saved;              /* the reductions that the forward saves, in its output `row_stats` */
  int saved_count;
  index_check *checks;
  int check_count;
  const char *same_as[MAX_PARAMS]; /* by param: another whose gradient is equal, or NULL */
} direction;

/* Makes both directions from the forward's `results`. False if the op has no gradient, and then
 * `backward` is left alone. */
bool make_directions(graph *g, node **results, direction *forward, direction *backward);

/* Marks, by id, the nodes that a direction's results and checks depend on. If `only` is not NONE,
 * the other params' results are left out. */
bool *needed_by(const graph *g, const direction *d, int only);

/* ---- plan.c ---- */

/* An entry of the program's table: the fields of an ext_row_value, and then what only the compiler
 * needs to know. */
typedef struct value {
  const char *role, *name;
  unsigned passes;
  bool is_integer, is_indexed;
  int entry;

  const node *node;   /* the node that it holds, or that an output is set to */
  const param *param; /* its tensor, if that has a value for each element; or else NULL */
  bool is_output;
} value;

/* Stages are numbered in the order in which they run:
 *
 *   -1          0             1        2             3
 *   constants   row stage 0   pass 0   row stage 1   pass 1 ... */
enum { CONSTANTS_STAGE = -1 };
static inline int row_stage(int passes_before) { return 2 * passes_before; }
static inline int pass_stage(int pass) { return 2 * pass + 1; }
static inline bool is_pass(int stage) { return stage > 0 && stage % 2 == 1; }

typedef struct program {
  graph *g;
  const direction *direction;
  value values[MAX_VALUES];
  int value_count, pass_count;
  int *value_of;   /* by id: the value that holds a node, or NONE */
  int first_check; /* the value that names the first index; the others follow it */
} program;

program *plan(graph *g, const direction *d);

/* The stage in which a value is set, or SET_BY_LAYER. */
enum { SET_BY_LAYER = -2 }; /* as an input is */
int stage_that_sets(const program *p, const value *v);

/* What that stage sets it to. For a reduction that is its term. */
static inline const node *term_of(const value *v) {
  return is_reduction(v->node) && !v->is_output ? v->node->operands[0] : v->node;
}

/* The first row stage that knows both a check's index and its condition. */
int stage_of_check(const index_check *c);

/* Whether a stage computes a node itself, or else reads the value that holds it. */
bool is_computed_in(const node *n, int stage);

/* How often a stage uses each node, by id. */
int *uses_in(const program *p, int stage);

/* ---- print_*.c ---- */

const char *dtype_constant(source *s, int dtype); /* "EXT_FLOAT32" */

void print_program(FILE *to, const program *p);   /* its values and its stages */
void print_constants(FILE *to, const program *p); /* the function that sets them */

/* Prints an EXT_ROW_KERNEL for each set of dtypes, and returns their number. `*count` counts those
 * of the whole file. */
int print_kernels(FILE *to, const program *p, int *count);

void print_declaration(FILE *to, const program *p, int kernel_count);
