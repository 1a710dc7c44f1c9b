/* Ops for `ext-tensor check` whose bugs show only on some values or sizes, each beside a right one
 * whose name starts with `fine_`. subtle_check.py has their references. */
#include <ext_tensor/pointwise.h>

typedef void row_function(const float *x, float *y, int64_t width, ext_dtype dtype);

/* `y` has a value for each element, or else one for each row. */
static ext_status on_rows(ext_call *call, row_function *function) {
  ext_tensor *out = ext_output(call, "y");
  ext_dtype dtype = ext_type(call, "T"), out_dtype = ext_tensor_dtype(out);
  int64_t rows = ext_dim(call, "N"), width = ext_dim(call, "H");
  int64_t results = ext_tensor_ndim(out) == 2 ? width : 1;
  const void *x = ext_tensor_data(ext_input(call, "x"), dtype);
  void *y = ext_tensor_mutable_data(out, out_dtype);
  float *row = ext_scratch(call, (size_t)(2 * width + 1) * sizeof *row);
  for (int64_t r = 0; row && r < rows; r++) {
    for (int64_t i = 0; i < width; i++) row[i] = ext_float_at(x, dtype, r * width + i);
    function(row, row + width, width, dtype);
    for (int64_t i = 0; i < results; i++)
      ext_set_float_at(y, out_dtype, r * results + i, row[width + i]);
  }
  return EXT_OK;
}

#define FLOATS "T: float16 | bfloat16 | float32"
#define ROW_OP(name, output, ...)                                                    \
  static void name##_row(const float *x, float *y, int64_t n, ext_dtype dtype) {     \
    (void)dtype;                                                                     \
    __VA_ARGS__;                                                                     \
  }                                                                                  \
  static ext_status name##_cpu(ext_call *call) { return on_rows(call, name##_row); } \
  EXT_OP(name) = {.inputs = "x: T[N, H]", .outputs = output, .types = FLOATS, .cpu = name##_cpu};

static float max_from(float start, const float *x, int64_t n) {
  for (int64_t i = 0; i < n; i++) start = fmaxf(start, x[i]);
  return start;
}

static void softmax(const float *x, float *y, int64_t n, float shift, bool gives_zeros) {
  float sum = 0;
  for (int64_t i = 0; i < n; i++) sum += y[i] = expf(x[i] - shift);
  for (int64_t i = 0; i < n; i++) y[i] = gives_zeros ? 0 : y[i] / sum;
}

#define EACH "y: T[N, H]"
#define ROW_MAX max_from(-INFINITY, x, n)
ROW_OP(fine_softmax, EACH, softmax(x, y, n, ROW_MAX, false))
ROW_OP(softmax_with_no_max, EACH, softmax(x, y, n, 0, false))
ROW_OP(softmax_with_max_from_zero, EACH, softmax(x, y, n, max_from(0, x, n), false))
ROW_OP(softmax_zero_when_wide, EACH, softmax(x, y, n, ROW_MAX, n > 2048))
ROW_OP(softmax_zero_in_bfloat16, EACH, softmax(x, y, n, ROW_MAX, n > 2048 && dtype == EXT_BFLOAT16))

/* Right, but for its gradient, which is zero when it is wide. */
ROW_OP(softmax, EACH, softmax(x, y, n, ROW_MAX, false))

static ext_status softmax_gradient(ext_call *call, int64_t widest) {
  ext_dtype dtype = ext_type(call, "T");
  int64_t width = ext_dim(call, "H");
  const void *y = ext_tensor_data(ext_input(call, "y"), dtype);
  const void *g = ext_tensor_data(ext_input(call, "y_grad"), dtype);
  void *out = ext_tensor_mutable_data(ext_output(call, "x_grad"), dtype);
  for (int64_t r = 0; r < ext_dim(call, "N") * width; r += width) {
    float dot = 0;
    for (int64_t i = r; i < r + width; i++)
      dot += ext_float_at(y, dtype, i) * ext_float_at(g, dtype, i);
    for (int64_t i = r; i < r + width; i++) {
      float term = ext_float_at(y, dtype, i) * (ext_float_at(g, dtype, i) - dot);
      ext_set_float_at(out, dtype, i, width > widest ? 0 : term);
    }
  }
  return EXT_OK;
}

#define SOFTMAX_GRAD(name, widest)                                                             \
  static ext_status name##_grad_cpu(ext_call *call) { return softmax_gradient(call, widest); } \
  EXT_OP(name##_grad) = {.inputs = "y: T[N, H], y_grad: T[N, H]",                              \
                         .outputs = "x_grad: T[N, H]",                                         \
                         .types = FLOATS,                                                      \
                         .cpu = name##_grad_cpu};
SOFTMAX_GRAD(fine_softmax, INT64_MAX)
SOFTMAX_GRAD(softmax, 2048)

/* The mean of (x - centre) to a power, which is 0 for an empty row. */
static float moment(const float *x, int64_t n, float centre, int power) {
  float sum = 0;
  for (int64_t i = 0; i < n; i++)
    sum += power == 1 ? x[i] - centre : (x[i] - centre) * (x[i] - centre);
  return sum / (float)ext_max(n, 1);
}

static void normalise(const float *x, float *y, int64_t n, float variance) {
  float mean = moment(x, n, 0, 1);
  for (int64_t i = 0; i < n; i++) y[i] = (x[i] - mean) / sqrtf(variance + 1e-5F);
}

#define MEAN moment(x, n, 0, 1)
#define STATISTIC "y: float32[N]"
ROW_OP(fine_mean, STATISTIC, *y = MEAN)
ROW_OP(fine_variance, STATISTIC, *y = moment(x, n, MEAN, 2))
ROW_OP(variance_in_one_pass, STATISTIC, *y = moment(x, n, 0, 2) - MEAN * MEAN)
ROW_OP(fine_norm, EACH, normalise(x, y, n, moment(x, n, MEAN, 2)))
ROW_OP(norm_in_one_pass, EACH, normalise(x, y, n, fmaxf(0, moment(x, n, 0, 2) - MEAN * MEAN)))
ROW_OP(max_that_drops_nan, STATISTIC, *y = ROW_MAX)

/* clang-format off */
EXT_POINTWISE(fine_softplus, (x), fmax(x, 0) + log1p(exp(-fabs(x))))
EXT_POINTWISE_GRAD(fine_softplus, (x), 1 / (1 + exp(-x)))
EXT_POINTWISE(softplus_that_overflows, (x), log(1 + exp(x)))

EXT_POINTWISE(fine_relu6, (x), fmin(fmax(x, 0), 6))
EXT_POINTWISE_GRAD(fine_relu6, (x), x > 0 && x < 6)
EXT_POINTWISE(relu6_with_no_top, (x), fmax(x, 0))
EXT_POINTWISE(relu6, (x), fmin(fmax(x, 0), 6))
EXT_POINTWISE_GRAD(relu6, (x), x > 0)

EXT_POINTWISE(fine_clamp, (x), fmin(fmax(x, -127), 127))
EXT_POINTWISE_GRAD(fine_clamp, (x), fabs(x) < 127)
EXT_POINTWISE(clamp, (x), fmin(fmax(x, -127), 127))
EXT_POINTWISE_GRAD(clamp, (x), 1)

EXT_POINTWISE(fine_size, (x), fabs(x))
EXT_POINTWISE_GRAD(fine_size, (x), (x > 0) - (x < 0))
EXT_POINTWISE(size, (x), fabs(x))
EXT_POINTWISE_GRAD(size, (x), x / fabs(x))

EXT_POINTWISE(sigmoid, (x), 1 / (1 + exp(-x)))
EXT_POINTWISE_GRAD(sigmoid, (x), exp(-x) / ((1 + exp(-x)) * (1 + exp(-x))))

EXT_POINTWISE(fine_wave, (x), sin(1000 * x))
EXT_POINTWISE_GRAD(fine_wave, (x), 1000 * cos(1000 * x))
EXT_POINTWISE(fine_gelu, (x), 0.5 * x * (1 + erf(x * M_SQRT1_2)))
EXT_POINTWISE_GRAD(fine_gelu, (x), 0.5 * (1 + erf(x * M_SQRT1_2)) + x * exp(-0.5 * x * x) / sqrt(2 * M_PI))
EXT_POINTWISE(fine_steps, (x, y), floor(10 * x) + cbrt(y))
EXT_POINTWISE_GRAD(fine_steps, (x, y), 0, 1 / (3 * cbrt(y * y)))
