/* Records what a shape rule does with a caller's expressions, so that only the steps which a result
 * needs are replayed on the caller's algebra. A size here is one of base/size.h. */
#pragma once

#include <ext_tensor/bound.h>

#include "base/size.h"

typedef struct expression_graph {
  const ext_algebra *algebra;
  struct expression_node *nodes; /* by their symbols' numbers; the owner frees them */
  int64_t count, capacity;
  ext_status failure; /* the first, whose message is this thread's latest */
} expression_graph;

int64_t expression_import(expression_graph *graph, ext_size size);
ext_size expression_export(expression_graph *graph, int64_t size);

/* The two halves of a size_algebra. */
int64_t expression_answer(expression_graph *graph, size_question question, int64_t a, int64_t b);
ext_text expression_name(const expression_graph *graph, int64_t symbol);
