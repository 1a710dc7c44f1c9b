/* The expression graph of expressions.h. */
#include "bound/expressions.h"

#include <stdlib.h>

enum { GIVEN = -1 }; /* the operation of a node that is one of the caller's expressions */

typedef struct expression_node {
  int operation;          /* a size_question, or GIVEN */
  int64_t a, b;           /* the operands, as sizes. For GIVEN, `a` is the expression's address */
  const void *expression; /* the caller's; NULL until the node is exported */
} node;

/* The operators of ext_algebra. It has no maximum: only strides need one, and they are never
 * exported. */
static const char operators[SIZE_MAX_OF + 1] = {
    [SIZE_ADD] = '+', [SIZE_SUB] = '-', [SIZE_MUL] = '*', [SIZE_DIV] = '/'};

/* The node that a size stands for, or NULL if it is a plain number. */
static node *node_of(const expression_graph *graph, int64_t size) {
  uint64_t number = (uint64_t)size - (uint64_t)FIRST_SYMBOL;
  return number < (uint64_t)graph->count ? &graph->nodes[number] : NULL;
}

/* The symbol of a node, which is added if it is new. Equal nodes get the same symbol (hash consing,
 * but with a linear search), and that is how two sizes are known to be equal. */
static int64_t intern(expression_graph *graph, node wanted) {
  for (int64_t i = 0; i < graph->count; i++) {
    const node *n = &graph->nodes[i];
    if (n->operation == wanted.operation && n->a == wanted.a && n->b == wanted.b)
      return FIRST_SYMBOL + i;
  }
  if (graph->count == graph->capacity) {
    int64_t capacity = 2 * graph->capacity + 16;
    node *grown = realloc(graph->nodes, (size_t)capacity * sizeof *grown);
    if (!grown) return graph->failure = error_no_memory((size_t)capacity * sizeof *grown), 1;
    graph->nodes = grown;
    graph->capacity = capacity;
  }
  graph->nodes[graph->count] = wanted;
  return FIRST_SYMBOL + graph->count++;
}

int64_t expression_import(expression_graph *graph, ext_size size) {
  if (!size.expression) return size.number;
  return intern(graph, (node){GIVEN, (int64_t)(intptr_t)size.expression, 0, size.expression});
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as a shape rule's formula */
ext_size expression_export(expression_graph *graph, int64_t size) {
  node *n = node_of(graph, size);
  if (!n) return (ext_size){size, NULL};
  if (n->expression) return (ext_size){0, n->expression};

  ext_size a = expression_export(graph, n->a), b = expression_export(graph, n->b);
  if (graph->failure) return a;
  n->expression = graph->algebra->combine(graph->algebra->context, operators[n->operation], a, b);
  if (!n->expression) graph->failure = ext_fail(EXT_RUNTIME_ERROR, "the algebra gave NULL");
  return (ext_size){0, n->expression};
}

static bool can_be_equal(expression_graph *graph, int64_t a, int64_t b) {
  if (!graph->algebra->require_equal) return true;
  ext_size left = expression_export(graph, a), right = expression_export(graph, b);
  return graph->failure || graph->algebra->require_equal(graph->algebra->context, left, right);
}

int64_t expression_answer(expression_graph *graph, size_question question, int64_t a, int64_t b) {
  if (graph->failure) return 1;
  switch (question) {
    case SIZE_SAME: return false;
    case SIZE_MATCH: return can_be_equal(graph, a, b);
    case SIZE_PIN:
      graph->failure =
          ext_fail(EXT_INVALID_ARGUMENT,
                   "its shape rule reads a dim as a number, but that is an expression");
      return 1;
    default: return intern(graph, (node){(int)question, a, b, NULL});
  }
}

ext_text expression_name(const expression_graph *graph, int64_t symbol) {
  ext_text name = {""};
  text_append(&name, "s%td", node_of(graph, symbol) - graph->nodes);
  return name;
}
