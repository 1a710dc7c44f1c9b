/* The parser for a file's ops and helpers. It is a recursive descent, with precedence climbing for
 * binary operators. signature.c parses what comes before an op's body. */
#include "syntax.h"

/* C's binary operators, from the loosest to the tightest. */
static const char *const precedences[] = {" || ",    " && ",        " | ",     " ^ ",   " & ",
                                          " == != ", " < <= > >= ", " << >> ", " + - ", " * / % "};
enum { PRECEDENCE_COUNT = sizeof precedences / sizeof *precedences, ORDERING = 6 /* that of < */ };

/* A binary operator's precedence, as an index of `precedences`; or NONE for any other token. */
static int precedence_of(token symbol) {
  char spaced[8];
  if (symbol.kind != TOKEN_PUNCTUATOR) return NONE;
  snprintf(spaced, sizeof spaced, " %s ", symbol.text);
  for (int precedence = 0; precedence < PRECEDENCE_COUNT; precedence++) {
    if (strstr(precedences[precedence], spaced)) return precedence;
  }
  return NONE;
}

static const tree *make_tree(scanner *s, tree_kind kind, token head, int count,
                             const tree *const *operands) {
  tree *made = NEW(s->source, tree, 1);
  *made = (tree){kind, head, count, NEW(s->source, const tree *, count)};
  for (int i = 0; i < count; i++) made->operands[i] = operands[i];
  return made;
}

static void go_deeper(scanner *s) {
  if (++s->nesting > MAX_NESTING)
    fail(s->source, s->next.at, "this is nested more than %d deep; give a part of it a name",
         MAX_NESTING);
}

static const tree *parse_call(scanner *s, token name) {
  const tree *operands[MAX_HELPER_PARAMS];
  int count = 0;
  while (!accept(s, ")")) {
    if (same(s->next.text, "="))
      fail(s->source, s->next.at,
           "arguments have no names here; a reduction always runs along the row");
    if (count > 0) expect(s, ",", "or ')' after an argument");
    if (count == MAX_HELPER_PARAMS)
      fail(s->source, s->next.at, "a call may have up to %d arguments; pass fewer",
           MAX_HELPER_PARAMS);
    operands[count++] = parse_expression(s);
  }
  return make_tree(s, TREE_CALL, name, count, operands);
}

static const tree *parse_primary(scanner *s) {
  token first = scan(s);
  if (first.kind == TOKEN_INTEGER || first.kind == TOKEN_REAL)
    return make_tree(s, TREE_NUMBER, first, 0, NULL);
  if (first.kind == TOKEN_NAME)
    return accept(s, "(") ? parse_call(s, first) : make_tree(s, TREE_NAME, first, 0, NULL);
  if (!same(first.text, "(")) fail(s->source, first.at, "expected a number, a name or '('");
  const tree *inner = parse_expression(s);
  expect(s, ")", "to close the '('");
  return inner;
}

static const tree *parse_unary(scanner *s) {
  token symbol = s->next;
  if (accept(s, "-") || accept(s, "+") || accept(s, "!") || accept(s, "~")) {
    go_deeper(s);
    const tree *operand = parse_unary(s);
    s->nesting--;
    return same(symbol.text, "+") ? operand : make_tree(s, TREE_OPERATOR, symbol, 1, &operand);
  }
  const tree *value = parse_primary(s);
  for (symbol = s->next; accept(s, "["); symbol = s->next) {
    const tree *index = parse_expression(s);
    expect(s, "]", "after the index: x[t] takes one entry of the row, and there are no slices");
    value = make_tree(s, TREE_INDEX, symbol, 2, (const tree *[]){value, index});
  }
  return value;
}

/* Parses a chain of the binary operators whose precedence is `loosest` or tighter. */
static const tree *parse_binary(scanner *s, int loosest) {
  const tree *left = parse_unary(s);
  for (int precedence, previous = NONE; (precedence = precedence_of(s->next)) >= loosest;
       previous = precedence) {
    token symbol = scan(s);
    if (precedence == ORDERING && previous == ORDERING)
      fail(s->source, symbol.at,
           "C would compare the result of a comparison here; write a < b && b < c");
    const tree *right = parse_binary(s, precedence + 1);
    left = make_tree(s, TREE_OPERATOR, symbol, 2, (const tree *[]){left, right});
  }
  return left;
}

const tree *parse_expression(scanner *s) {
  go_deeper(s);
  const tree *value = parse_binary(s, 0);
  token symbol = s->next;
  if (accept(s, "?")) {
    const tree *if_true = parse_expression(s);
    expect(s, ":", "and the other branch, as in c ? a : b");
    const tree *if_false = parse_expression(s);
    value = make_tree(s, TREE_OPERATOR, symbol, 3, (const tree *[]){value, if_true, if_false});
  }
  s->nesting--;
  return value;
}

static statement *parse_statement(scanner *s) {
  statement *made = NEW(s->source, statement, 1);
  made->name = expect_name(s, "a statement, as in y = x * x; or the '}' that ends the op");
  const char *word = made->name.text;
  if (!accept(s, "=")) {
    fail(s->source, made->name.at, "a statement is name = expression; %s",
         same(word, "if") ? "for a choice write c ? a : b"
         : same(word, "for") || same(word, "while")
             ? "a loop other than a reduction needs a hand-written kernel"
         : same(word, "return")       ? "assign each output by its name"
         : same(s->next.text, "[")    ? "an output is assigned whole, as in y = column == t ? a : b"
         : s->next.kind == TOKEN_NAME ? "a name needs no type"
                                      : "each name is assigned once, with a plain =");
  }
  made->value = parse_expression(s);
  expect(s, ";", "to end the statement, or an operator");
  return made;
}

/* The length of a name without the "_grad" endings that it may have. */
static size_t stem_length(const char *name) {
  const size_t ending = strlen("_grad");
  size_t length = strlen(name);
  while (length > ending && strncmp(name + length - ending, "_grad", ending) == 0) length -= ending;
  return length;
}

/* Two ops can't be called f and f_grad, as the compiler gives the second name to f's gradient. */
static void check_name_is_free(source *s, const formula_file *file, const signature *op) {
  const size_t stem = stem_length(op->name);
  for (int i = 0; i < file->op_count; i++) {
    const char *other = file->ops[i]->signature.name;
    if (same(op->name, other)) fail(s, op->at, "there is an op %s already; rename this one", other);
    if (stem_length(other) == stem && strncmp(op->name, other, stem) == 0)
      fail(s, op->at, "%s and %s clash, as a derived gradient is named with _grad; rename one",
           op->name, other);
  }
}

static void parse_op(scanner *s, formula_file *file, const char *doc) {
  if (file->op_count == MAX_OPS)
    fail(s->source, s->next.at, "a file may have up to %d ops; move the rest to another", MAX_OPS);
  formula *op = NEW(s->source, formula, 1);
  signature *own = &op->signature;
  own->doc = doc;
  parse_signature(s, own);
  expect(s, "{", "and the op's body");
  check_signature(s->source, own);
  check_name_is_free(s->source, file, own);
  for (statement **last = &op->body; !same(s->next.text, "}"); last = &(*last)->next) {
    if (++op->statement_count > MAX_OPERATIONS)
      fail(s->source, s->next.at, "an op may have up to %d statements; split it", MAX_OPERATIONS);
    *last = parse_statement(s);
  }
  op->end = scan(s).at;
  accept(s, ";");
  file->ops[file->op_count++] = op;
}

static void parse_helper(scanner *s, formula_file *file) {
  helper *made = NEW(s->source, helper, 1);
  made->name = expect_name(s, "the helper's name");
  if (file->helper_count == MAX_HELPERS)
    fail(s->source, made->name.at, "a file may have up to %d helpers; split it", MAX_HELPERS);
  for (int i = 0; i < file->helper_count; i++) {
    if (same(file->helpers[i]->name.text, made->name.text))
      fail(s->source, made->name.at, "there is a helper %s already; rename this one",
           made->name.text);
  }
  expect(s, "(", "and the helper's parameters");
  while (!accept(s, ")")) {
    if (made->param_count > 0) expect(s, ",", "or ')': a helper's parameters have no types");
    token name = expect_name(s, "a parameter's name");
    if (made->param_count == MAX_HELPER_PARAMS)
      fail(s->source, name.at, "a helper may have up to %d parameters; split it",
           MAX_HELPER_PARAMS);
    for (int i = 0; i < made->param_count; i++) {
      if (same(made->params[i], name.text))
        fail(s->source, name.at, "'%s' is declared twice; rename one", name.text);
    }
    made->params[made->param_count++] = name.text;
  }
  expect(s, "=", "and one expression, as in def square(x) = x * x;");
  made->body = parse_expression(s);
  expect(s, ";", "to end the helper, or an operator");
  file->helpers[file->helper_count++] = made;
}

formula_file *parse_file(source *s, const char *text) {
  formula_file *file = NEW(s, formula_file, 1);
  scanner tokens = scanner_of(s, text);
  while (tokens.next.kind != TOKEN_END) {
    const char *doc = scan_doc(&tokens);
    if (accept(&tokens, "op")) {
      parse_op(&tokens, file, doc);
    } else if (accept(&tokens, "def")) {
      parse_helper(&tokens, file);
    } else {
      fail(s, tokens.next.at,
           "expected 'op' or 'def', as in op twice(x: T[*]) -> (y: T[*]) { y = 2 * x; }");
    }
  }
  return file;
}
