/* Symbolic sizes for ext_bound_infer.
 *
 * A shape rule computes with the int64 sizes of base/size.h, in which some values stand for
 * symbols. The caller has expressions of its own, as opaque pointers. Between the two is an
 * expression graph, with a node for each symbol: either one of the caller's expressions, or an
 * operation on two sizes.
 *
 * The graph is evaluated lazily. The caller's algebra is asked to build an expression only when an
 * output's shape or an equality needs it, so it never sees the rest, such as the arithmetic on
 * strides. */
#pragma once

#include <ext_tensor/bound.h>

#include "base/size.h"

typedef struct expression_graph {
  const ext_algebra *algebra;
  struct expression_node *nodes; /* indexed by symbol number; the graph's owner frees them */
  int64_t count, capacity;
  ext_status failure; /* the first one. Later calls do nothing useful */
} expression_graph;

/* Convert a size from the caller's form to that of base/size.h, and back. */
int64_t expression_import(expression_graph *graph, ext_size size);
ext_size expression_export(expression_graph *graph, int64_t size);

/* The two functions of a size_algebra. */
int64_t expression_answer(expression_graph *graph, size_question question, int64_t a, int64_t b);
ext_text expression_name(const expression_graph *graph, int64_t symbol);
