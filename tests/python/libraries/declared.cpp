// Ops for what a declaration can say of gradients and floats. declared.cu adds their GPU kernels.
#include <ext_tensor.h>
#include <ext_tensor/shape.h>

#ifdef __CUDACC__
#include <ext_tensor/cuda.cuh>
#define AT(i) [=] __host__ __device__(int64_t i)
#define KERNELS(kernel) .cpu = kernel, .gpu = kernel

template <class Body>
__global__ void on_gpu(Body body) {
  body(blockIdx.x);
}
#else
#define AT(i) [=](int64_t i)
#define KERNELS(kernel) .cpu = kernel
#endif

// Runs the body for each element of a tensor, where that tensor is.
template <class Body>
ext_status each_of(const ext_tensor *tensor, Body body) {
  int64_t count = ext_tensor_size(tensor);
#ifdef __CUDACC__
  if (ext_tensor_place(tensor).kind == EXT_PLACE_GPU) {
    if (count > 0) on_gpu<<<count, 1, 0, ext::stream_of(tensor)>>>(body);
    return EXT_OK;
  }
#endif
  for (int64_t i = 0; i < count; i++) body(i);
  return EXT_OK;
}

static const float *in(ext_call *call, const char *name) {
  const ext_tensor *tensor = ext_input(call, name);
  return tensor ? static_cast<const float *>(ext_tensor_data(tensor, EXT_FLOAT32)) : nullptr;
}

static float *out(ext_call *call, const char *name) {
  ext_tensor *tensor = ext_output(call, name);
  return tensor ? static_cast<float *>(ext_tensor_mutable_data(tensor, EXT_FLOAT32)) : nullptr;
}

// ---- y is the cube of x. What becomes of the square is declared in several ways ----

ext_status cube(ext_call *call) {
  const float *x = in(call, "x");
  float *y = out(call, "y"), *square = out(call, "square");
  return each_of(
      ext_input(call, "x"), AT(i) {
        y[i] = x[i] * x[i] * x[i];
        if (square) square[i] = x[i] * x[i];
      });
}

ext_status cube_grad(ext_call *call) {
  const float *square = in(call, "square"), *y_grad = in(call, "y_grad");
  float *x_grad = out(call, "x_grad");
  return each_of(ext_input(call, "square"), AT(i) { x_grad[i] = 3 * square[i] * y_grad[i]; });
}

#define CUBE(name, results)                                                      \
  EXT_OP(name) = {.inputs = "x: float32[N]", .outputs = results, KERNELS(cube)}; \
  EXT_OP(name##_grad) = {.inputs = "square: float32[N], y_grad: float32[N]",     \
                         .outputs = "x_grad: float32[N]",                        \
                         KERNELS(cube_grad)}

CUBE(forgets_square, "y: float32[N], square: float32[N]");
CUBE(freezes_square, "y: float32[N], square: nograd float32[N]");
CUBE(saves_square, "square: saved float32[N], y: float32[N]");
CUBE(may_save_square, "y: float32[N], square: saved optional float32[N]");

// A gradient that is absent adds nothing. One that is all zeros leaves NaN, to be seen by.
ext_status powers_grad(ext_call *call) {
  const float *x = in(call, "x"), *y_grad = in(call, "y_grad"), *s_grad = in(call, "square_grad");
  float *x_grad = out(call, "x_grad");
  return each_of(
      ext_input(call, "x"), AT(i) {
        x_grad[i] =
            (y_grad ? 3 * x[i] * x[i] * y_grad[i] : 0) + (s_grad ? 2 * x[i] * s_grad[i] : 0);
        if ((y_grad && y_grad[i] == 0) || (s_grad && s_grad[i] == 0))
          x_grad[i] = __builtin_nanf("");
      });
}

EXT_OP(powers) = {
    .inputs = "x: float32[N]", .outputs = "y: float32[N], square: float32[N]", KERNELS(cube)};
EXT_OP(powers_grad) = {
    .inputs = "x: float32[N], y_grad: optional float32[N], square_grad: optional float32[N]",
    .outputs = "x_grad: float32[N]",
    KERNELS(powers_grad)};

// ---- Gradients that equal others: y = 2a + 2b + skip ----

ext_status residual(ext_call *call) {
  const float *a = in(call, "a"), *b = in(call, "b"), *skip = in(call, "skip");
  float *y = out(call, "y");
  return each_of(ext_input(call, "a"), AT(i) { y[i] = 2 * a[i] + 2 * b[i] + skip[i]; });
}

ext_status residual_grad(ext_call *call) {
  const float *y_grad = in(call, "y_grad");
  float *a_grad = out(call, "a_grad");
  return each_of(
      ext_input(call, "y_grad"), AT(i) {
        if (a_grad) a_grad[i] = 2 * y_grad[i];
      });
}

EXT_OP(residual) = {.inputs = "a: float32[N], b: float32[N], skip: float32[N]",
                    .outputs = "y: float32[N]",
                    KERNELS(residual)};
EXT_OP(residual_grad) = {
    .inputs = "y_grad: float32[N]",
    .outputs = "a_grad: float32[N], b_grad: float32[N] = a_grad, skip_grad: float32[N] = y_grad",
    KERNELS(residual_grad)};

// ---- Floats ----

ext_status scale(ext_call *call, const char *from, const char *to) {
  const float *x = in(call, from);
  float *y = out(call, to);
  double by = ext_attr_float(call, "by");
  for (int64_t k = 0; k < ext_dim(call, "K"); k++) by *= ext_attr_floats(call, "more")[k];
  return each_of(ext_input(call, from), AT(i) { y[i] = float(by * x[i]); });
}

ext_status times(ext_call *call) { return scale(call, "x", "y"); }
ext_status times_grad(ext_call *call) { return scale(call, "y_grad", "x_grad"); }

ext_status refuse_negative(ext_call *call) {
  if (!ext_attr_is_known(call, "by") || ext_attr_float(call, "by") >= 0) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT, "by is negative");
}

EXT_OP(times) = {.inputs = "x: float32[N]",
                 .attrs = "by: float = 2, more: list(K) float = []",
                 .outputs = "y: float32[N]",
                 KERNELS(times),
                 .shape = refuse_negative};
EXT_OP(times_grad) = {.inputs = "y_grad: float32[N]",
                      .attrs = "by: float = 2, more: list(K) float = []",
                      .outputs = "x_grad: float32[N]",
                      KERNELS(times_grad)};

// The size of its result depends on a float.
ext_status head(ext_call *call) {
  const float *x = in(call, "x");
  float *y = out(call, "y");
  return each_of(ext_output(call, "y"), AT(i) { y[i] = x[i]; });
}

ext_status head_shape(ext_call *call) {
  ext_extent size = ext_extent_of(int64_t(8 * ext_attr_float(call, "share")));
  return ext_set_output_shape(call, "y", 1, &size);
}

EXT_OP(head) = {.inputs = "x: float32[8]",
                .attrs = "share: float",
                .outputs = "y: float32[*]",
                KERNELS(head),
                .shape = head_shape};

// ---- Writes in place ----

// For one or two dims.
ext_status step(ext_call *call) {
  const ext_tensor *weights = ext_input(call, "w");
  int last = ext_tensor_ndim(weights) - 1;
  int64_t columns = ext_tensor_shape(weights)[last];
  int64_t down = ext_tensor_strides(weights)[0], across = ext_tensor_strides(weights)[last];
  const float *slope = in(call, "slope");
  auto *w =
      static_cast<float *>(ext_tensor_mutable_strided_data(ext_output(call, "w"), EXT_FLOAT32));
  float rate = float(ext_attr_float(call, "rate"));
  return each_of(
      weights, AT(i) { w[i / columns * down + i % columns * across] -= rate * slope[i]; });
}

EXT_OP(step) = {.inputs = "w: mut strided float32[...], slope: float32[...]",
                .attrs = "rate: float",
                KERNELS(step)};

ext_status negate_and_count(ext_call *call) {
  const float *x = in(call, "x");
  float *y = out(call, "y"), *total = out(call, "total");
  return each_of(
      ext_input(call, "x"), AT(i) {
        y[i] = -x[i];
        if (total) total[i] += x[i];
      });
}

EXT_OP(negate_and_count) = {.inputs = "x: float32[N], total: optional mut float32[N]",
                            .outputs = "y: float32[N]",
                            KERNELS(negate_and_count)};
