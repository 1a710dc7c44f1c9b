/* Implements op_cases.h: the arguments of each built-in op, in several dtypes and sizes. */
#include "op_cases.h"

#define WITH_GRADIENT(name) name, name "_grad"

const char *const built_in_ops[] = {
    WITH_GRADIENT("cast"),
    WITH_GRADIENT("elementwise_add"),
    WITH_GRADIENT("elementwise_sub"),
    WITH_GRADIENT("elementwise_mul"),
    WITH_GRADIENT("elementwise_div"),
    WITH_GRADIENT("elementwise_min"),
    WITH_GRADIENT("elementwise_max"),
    WITH_GRADIENT("elementwise_pow"),
    WITH_GRADIENT("prelu"),
    WITH_GRADIENT("sequence_pool"),
    WITH_GRADIENT("sequence_pool_concat"),
    WITH_GRADIENT("emb_layernorm"),
    WITH_GRADIENT("embedding_pool"),
    "embedding_pool_sparse_grad",
    "quantized_elementwise",
};

typedef struct form {
  ext_dtype dtype;
  bool is_transposed;
  int64_t rows, width;
  const char *pool_type;
} form;

static const form forms[OP_FORMS] = {
    {EXT_BFLOAT16, false, 37, 3, "sqrt"},   /* on one thread, or in one block */
    {EXT_FLOAT16, false, 4100, 19, "max"},  /* with no aligned row */
    {EXT_FLOAT32, false, 640, 128, "mean"}, /* with whole vectors */
    {EXT_FLOAT64, true, 300, 70, "min"},    /* which is tiled or copied */
};

static ext_tensor *matrix(const form *f, ext_dtype dtype, int64_t rows, int64_t width) {
  return f->is_transposed ? transposed(noise(dtype, SHAPE(width, rows), 0.5, 4))
                          : noise(dtype, SHAPE(rows, width), 0.5, 4);
}

static ext_tensor *input(const form *f) { return matrix(f, f->dtype, f->rows, f->width); }
static ext_tensor *row(const form *f) { return noise(f->dtype, SHAPE(f->width), -2, 2); }

static void add(op_case *c, ext_arg arg) {
  ck_assert_int_lt(c->arg_count, MAX_CASE_ARGS);
  c->args[c->arg_count++] = arg;
  c->input_count += arg.kind == EXT_ARG_TENSOR;
}

static void add_tensor(op_case *c, const ext_tensor *tensor) {
  add(c, ext_arg_tensor(NULL, tensor));
}

static void add_pair(op_case *c, ext_arg_kind kind, const void *first, const void *second) {
  const void **pair = zeroed(2, sizeof *pair);
  pair[0] = first;
  pair[1] = second;
  add(c, ext_arg_list(kind == EXT_ARG_STRING ? "pool_types" : NULL, kind, 2, (const void *)pair));
}

enum { SEQUENCES = 4 }; /* a short one, an empty one, most of the rows, and the rest */

static ext_tensor *sequence_offsets(const form *f) {
  return VECTOR(EXT_INT32, 0, 2, 2, (double)f->rows - 9, (double)f->rows);
}

static void add_pool(op_case *c, const form *f, bool is_concat, bool is_gradient) {
  ext_tensor *offsets = sequence_offsets(f);
  if (is_concat) {
    add_pair(c, EXT_ARG_TENSOR, input(f), input(f));
    add_pair(c, EXT_ARG_TENSOR, offsets, offsets);
  } else {
    add_tensor(c, input(f));
    add_tensor(c, offsets);
  }
  if (is_gradient) add_tensor(c, matrix(f, f->dtype, SEQUENCES, f->width * (1 + is_concat)));
  if (is_concat) {
    add_pair(c, EXT_ARG_STRING, f->pool_type, "last");
  } else {
    add(c, ext_arg_string("pool_type", f->pool_type));
  }
  c->output_count += is_concat && is_gradient;
}

static void add_embedding(op_case *c, const form *f, bool is_gradient) {
  enum { WORDS = 700, TYPES = 2 }; /* a gradient sorts the first's ids in two passes */
  add_pair(c, EXT_ARG_TENSOR, noise(EXT_INT64, SHAPE(f->rows), 0, WORDS),
           noise(EXT_INT32, SHAPE(f->rows), 0, TYPES));
  add_pair(c, EXT_ARG_TENSOR, matrix(f, f->dtype, WORDS, f->width),
           matrix(f, f->dtype, TYPES, f->width));
  add_tensor(c, row(f));
  add_tensor(c, row(f));
  if (is_gradient) add_tensor(c, input(f));
  c->output_count += 3 * is_gradient;
}

/* Two weighted slots share the second table, and none uses the first. */
static void add_lookups(op_case *c, const form *f, bool is_gradient, bool is_sparse) {
  enum { WORDS = 700, UNUSED = 2 };
  static const int64_t table_of[] = {1, 1};
  ext_tensor *offsets = sequence_offsets(f), *weights = noise(f->dtype, SHAPE(f->rows), -2, 2);
  add_pair(c, EXT_ARG_TENSOR, noise(EXT_INT64, SHAPE(f->rows), 0, WORDS),
           noise(EXT_INT32, SHAPE(f->rows), 0, 3));
  add_pair(c, EXT_ARG_TENSOR, offsets, offsets);
  add_pair(c, EXT_ARG_TENSOR, matrix(f, f->dtype, UNUSED, f->width),
           matrix(f, f->dtype, WORDS, f->width));
  if (is_gradient) add_tensor(c, matrix(f, f->dtype, SEQUENCES, 2 * f->width));
  add_pair(c, EXT_ARG_TENSOR, weights, weights);
  add_pair(c, EXT_ARG_STRING, f->pool_type, "last");
  add(c, ext_arg_list("table_of", EXT_ARG_INT, COUNT(table_of), table_of));
  c->output_count += 3 * is_gradient + is_sparse;
}

op_case op_case_at(int index) {
  const char *name = built_in_ops[index / OP_FORMS];
  const form *f = &forms[index % OP_FORMS];
  const bool is_gradient = strstr(name, "_grad");
  op_case c = {.op = ext_op_find(name), .output_count = 1};
  EXPECT(c.op ? NULL : ext_last_error());

  if (strstr(name, "embedding_pool")) {
    add_lookups(&c, f, is_gradient, strstr(name, "sparse"));
  } else if (strstr(name, "pool")) {
    add_pool(&c, f, strstr(name, "concat"), is_gradient);
  } else if (strstr(name, "emb")) {
    add_embedding(&c, f, is_gradient);
  } else if (strstr(name, "cast")) {
    add_tensor(&c, input(f));
    if (is_gradient) add_tensor(&c, matrix(f, EXT_COMPLEX64, f->rows, f->width));
    add(&c, ext_arg_int("dtype", EXT_COMPLEX64));
  } else if (strstr(name, "quantized")) {
    add_tensor(&c, matrix(f, EXT_INT8, f->rows, f->width));
    add_tensor(&c, noise(EXT_FLOAT32, SHAPE(f->width), -9, 9));
    add(&c, ext_arg_string("fn", "mul"));
    for (int scale = 1; scale <= 3; scale++) add(&c, ext_arg_float(NULL, scale));
  } else {
    add_tensor(&c, input(f));
    add_tensor(&c, row(f));
    if (is_gradient) add_tensor(&c, input(f));
    if (strstr(name, "prelu")) add(&c, ext_arg_string("mode", "channel"));
    c.output_count += is_gradient;
  }
  return c;
}

bool same_bits(const ext_tensor *a, const ext_tensor *b) {
  if (!a || !b) return a == b;
  ext_dtype dtype = ext_tensor_dtype(a);
  ext_tensor *first = ext_tensor_copy_to(a, ext_cpu()), *second = ext_tensor_copy_to(b, ext_cpu());
  const void *ours = ext_tensor_data(first, dtype), *theirs = ext_tensor_data(second, dtype);
  bool same = ours && theirs && ext_tensor_size(a) == ext_tensor_size(b) &&
              memcmp(ours, theirs, (size_t)ext_tensor_size(a) * ext_dtype_size(dtype)) == 0;
  ext_tensor_release(first);
  ext_tensor_release(second);
  return same;
}
