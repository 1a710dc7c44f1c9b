/* Ops with one bug each for `ext-tensor check` to find, and odd but right ones that it must
 * pass. */
#include <ext_tensor/ops.h>
#include <ext_tensor/pointwise.h>
#include <stdlib.h>

typedef struct view {
  const float *x;
  float *y;
  int64_t n;
} view;

static view view_of(ext_call *call) {
  return (view){ext_tensor_strided_data(ext_input(call, "x"), EXT_FLOAT32),
                ext_tensor_mutable_strided_data(ext_output(call, "y"), EXT_FLOAT32),
                ext_dim(call, "N")};
}

static ext_status copy(int64_t begin, int64_t end, void *context) {
  const view *v = context;
  for (int64_t i = begin; i < end; i++) v->y[i] = v->x[i];
  return EXT_OK;
}

/* Declares an op from x to y, of one shape. The kernel's body follows. */
#define PLANT_WITH(name, ...)                                                               \
  static ext_status name##_body(ext_call *call, view v);                                    \
  static ext_status name##_cpu(ext_call *call) { return name##_body(call, view_of(call)); } \
  EXT_OP(name) = {.cpu = name##_cpu, __VA_ARGS__};                                          \
  static ext_status name##_body(__attribute__((unused)) ext_call *call, view v)
#define PLANT(name) PLANT_WITH(name, .inputs = "x: float32[N]", .outputs = "y: float32[N]")

PLANT(divides_by_zero) {
  volatile int64_t share = 100 / v.n;
  return copy(share - share, v.n, &v);
}

PLANT(aborts_when_large) {
  if (v.n > 40) abort();
  return copy(0, v.n, &v);
}

PLANT(hangs) {
  for (volatile int64_t n = v.n; n >= 0;) {
  }
  return EXT_OK;
}

PLANT(misspells) { return copy(0, ext_dim(call, "M"), &v); }

PLANT_WITH(asks_for_float32, .inputs = "x: T[N]", .outputs = "y: T[N]",
           .types = "T: float32 | float16") {
  return copy(0, v.n, &v);
}

PLANT(rounds_up_to_4) { return copy(0, ext_ceil_div(v.n, 4) * 4, &v); }
PLANT(starts_early) { return copy(-1, v.n, &v); }
PLANT(drops_the_tail) { return copy(0, v.n > 16 ? v.n / 16 * 16 : v.n, &v); }

PLANT(overruns_scratch) {
  volatile float *scratch = ext_scratch(call, (size_t)v.n); /* not times sizeof(float) */
  for (int64_t i = 0; i < v.n; i++) scratch[i] = v.x[i];
  return copy(0, v.n, &v);
}

PLANT(trusts_scratch) {
  const float *scratch = ext_scratch(call, (size_t)v.n * sizeof *scratch);
  for (int64_t i = 0; i < v.n; i++) v.y[i] = v.x[i] + scratch[i];
  return EXT_OK;
}

PLANT(accumulates) {
  for (int64_t i = 0; i < v.n; i++) v.y[i] += v.x[i];
  return EXT_OK;
}

PLANT(uses_a_neighbour) {
  for (int64_t i = 0; i < v.n; i++) v.y[i] = v.x[i] + v.x[i + 1];
  return EXT_OK;
}

PLANT(peeks_past_the_end) {
  (void)((const volatile float *)v.x)[v.n];
  return copy(0, v.n, &v);
}

PLANT(changes_its_input) {
  for (int64_t i = 0; i < v.n; i++) v.y[i] = ((float *)v.x)[i] *= 2;
  return EXT_OK;
}

static ext_status add_noise(view v) {
  static int calls;
  calls++;
  for (int64_t i = 0; i < v.n; i++) v.y[i] = v.x[i] + (float)calls;
  return EXT_OK;
}

PLANT(counts_its_calls) { return add_noise(v); }

static ext_status sum_within_range(int64_t begin, int64_t end, void *context) {
  const view *v = context;
  for (int64_t i = begin; i < end; i++) v->y[i] = v->x[i] + (i > begin ? v->y[i - 1] : 0);
  return EXT_OK;
}

PLANT(depends_on_the_ranges) { return ext_parallel_for(v.n, 32768, sum_within_range, &v); }

PLANT_WITH(ignores_strides, .inputs = "x: strided float32[N]", .outputs = "y: float32[N]") {
  return copy(0, v.n, &v);
}

PLANT_WITH(ignores_output_strides, .inputs = "x: float32[N]", .outputs = "y: strided float32[N]") {
  return copy(0, v.n, &v);
}

PLANT_WITH(expects_its_optional_output, .inputs = "x: float32[N]",
           .outputs = "y: optional float32[N]") {
  return copy(0, v.n, &v);
}

PLANT(refuses_everything) { return ext_fail(EXT_INVALID_ARGUMENT, "%d is not right", (int)v.n); }

static ext_status undersized_cpu(ext_call *call) {
  int64_t count = ext_dim(call, "N") / 2;
  EXT_TRY(ext_tensor_reshape(ext_output(call, "y"), 1, &count));
  view v = {ext_tensor_data(ext_input(call, "x"), EXT_FLOAT32),
            ext_tensor_mutable_data(ext_output(call, "y"), EXT_FLOAT32), 0};
  for (int64_t i = 0; i < ext_dim(call, "N"); i += 2) v.y[i / 2] = v.x[i];
  return EXT_OK;
}

EXT_OP(undersizes_its_output) = {
    .inputs = "x: float32[N]", .outputs = "y: float32[?]", .cpu = undersized_cpu};

static ext_status gather_cpu(ext_call *call) {
  const float *table = ext_tensor_data(ext_input(call, "table"), EXT_FLOAT32);
  const int64_t *ids = ext_tensor_data(ext_input(call, "ids"), EXT_INT64);
  float *y = ext_tensor_mutable_data(ext_output(call, "y"), EXT_FLOAT32);
  for (int64_t i = 0; i < ext_dim(call, "N"); i++) y[i] = table[ids[i]];
  return EXT_OK;
}

EXT_OP(trusts_ids) = {
    .inputs = "table: float32[V], ids: int64[N]", .outputs = "y: float32[N]", .cpu = gather_cpu};

/* clang-format off */
EXT_POINTWISE(two_percent_off, (x, y), x * x * y)
EXT_POINTWISE_GRAD(two_percent_off, (x, y), 2 * x * y, 1.02 * x * x)

EXT_POINTWISE(wrong_below_zero, (x), x > 0 ? x : 0.1 * x)
EXT_POINTWISE_GRAD(wrong_below_zero, (x), x > 0)

/* The rest have no bug. */

EXT_POINTWISE(fine_with_kinks_and_poles, (x, y), fmax(x, y) + log(x) / y)
EXT_POINTWISE_GRAD(fine_with_kinks_and_poles, (x, y), (x > y) + 1 / (x * y), (x <= y) - log(x) / (y * y))
/* clang-format on */

/* On a long input the sum is so large that a small step in one element leaves it unchanged. */
static ext_status squares_cpu(ext_call *call) {
  view v = view_of(call);
  *v.y = 0;
  for (int64_t i = 0; i < v.n; i++) *v.y += v.x[i] * v.x[i];
  return EXT_OK;
}

static ext_status squares_grad_cpu(ext_call *call) {
  const float *x = ext_tensor_data(ext_input(call, "x"), EXT_FLOAT32);
  const float *y_grad = ext_tensor_data(ext_input(call, "y_grad"), EXT_FLOAT32);
  float *x_grad = ext_tensor_mutable_data(ext_output(call, "x_grad"), EXT_FLOAT32);
  for (int64_t i = 0; i < ext_dim(call, "N"); i++) x_grad[i] = 2 * x[i] * *y_grad;
  return EXT_OK;
}

EXT_OP(fine_sum) = {.inputs = "x: float32[N]", .outputs = "y: float32[]", .cpu = squares_cpu};
EXT_OP(fine_sum_grad) = {.inputs = "x: float32[N], y_grad: float32[]",
                         .outputs = "x_grad: float32[N]",
                         .cpu = squares_grad_cpu};

PLANT_WITH(fine_as_random, .inputs = "x: float32[N]", .outputs = "y: float32[N]",
           .flags = EXT_OP_NONDETERMINISTIC) {
  return add_noise(v);
}

/* ys[k] = xs[k] * the sum of xs[0], plus bias; a long float sum is noisy to difference. */
static ext_status lists_cpu(ext_call *call) {
  const ext_tensor *const *xs = ext_inputs(call, "xs"), *bias = ext_input(call, "bias");
  const float *first = ext_tensor_data(xs[0], EXT_FLOAT32);
  float sum = 0, shift = bias ? *(const float *)ext_tensor_data(bias, EXT_FLOAT32) : 0;
  for (int64_t i = 0; i < ext_dim(call, "N"); i++) sum += first[i];
  for (int64_t k = 0; k < ext_dim(call, "K"); k++) {
    const float *x = ext_tensor_data(xs[k], EXT_FLOAT32);
    float *y = ext_tensor_mutable_data(ext_outputs(call, "ys")[k], EXT_FLOAT32);
    for (int64_t i = 0; i < ext_dim(call, "N"); i++) y[i] = x[i] * sum + shift;
  }
  return EXT_OK;
}

static ext_status lists_grad_cpu(ext_call *call) {
  const ext_tensor *const *xs = ext_inputs(call, "xs"), *const *grads = ext_inputs(call, "ys_grad");
  int64_t n = ext_dim(call, "N");
  double sum = 0, of_sum = 0, of_bias = 0;
  for (int64_t k = 0; k < ext_dim(call, "K"); k++) {
    const float *x = ext_tensor_data(xs[k], EXT_FLOAT32),
                *grad = ext_tensor_data(grads[k], EXT_FLOAT32);
    for (int64_t i = 0; i < n; i++) {
      sum += k == 0 ? x[i] : 0;
      of_sum += grad[i] * x[i];
      of_bias += grad[i];
    }
  }
  for (int64_t k = 0; k < ext_dim(call, "K"); k++) {
    ext_tensor *wanted = ext_outputs(call, "xs_grad")[k];
    const float *grad = ext_tensor_data(grads[k], EXT_FLOAT32);
    float *out = wanted ? ext_tensor_mutable_data(wanted, EXT_FLOAT32) : NULL;
    for (int64_t i = 0; out && i < n; i++) out[i] = (float)(grad[i] * sum + (k == 0 ? of_sum : 0));
  }
  ext_tensor *bias_grad = ext_output(call, "bias_grad");
  return bias_grad ? ext_tensor_fill(bias_grad, of_bias) : EXT_OK;
}

EXT_OP(fine_with_lists) = {.inputs = "xs: list(K) float32[N], bias: optional float32[]",
                           .outputs = "ys: list(K) float32[N]",
                           .cpu = lists_cpu};
EXT_OP(fine_with_lists_grad) = {
    .inputs = "xs: list(K) float32[N], bias: optional shape float32[], ys_grad: list(K) float32[N]",
    .outputs = "xs_grad: list(K) optional float32[N], bias_grad: optional float32[]",
    .cpu = lists_grad_cpu};

/* Its kernel is right, but autograd would trust the declaration, and hand on result_grad. */
static ext_status claims_identity_grad_cpu(ext_call *call) {
  const ext_tensor *given = ext_input(call, "result_grad");
  return ext_elementwise_add_into(ext_output(call, "x_grad"), given, given, -1);
}

EXT_POINTWISE(claims_identity, (x), 2 * x)
EXT_OP(claims_identity_grad) = {.inputs = "x: shape T[*], result_grad: strided T[*]",
                                .outputs = "x_grad: T[*] = result_grad",
                                .types = "T: float16 | bfloat16 | float32 | float64",
                                .cpu = claims_identity_grad_cpu,
                                .flags = EXT_OP_POINTWISE};
