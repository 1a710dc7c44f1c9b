/* One op in several builds: y = FACTOR * x * x. With BY_RESULT its gradient takes y in place of x,
 * so a backward that was compiled for the other build gives wrong values. */
#include <ext_tensor.h>
#include <math.h>

#ifndef ATTRS
#define ATTRS ""
#endif
#ifdef BY_RESULT
#define KEPT "y"
#define SLOPE(kept) (2 * FACTOR * sqrt((kept) / FACTOR))
#else
#define KEPT "x"
#define SLOPE(kept) (2 * FACTOR * (kept))
#endif

static ext_status square_cpu(ext_call *call) {
  const double *x = ext_tensor_data(ext_input(call, "x"), EXT_FLOAT64);
  double *y = ext_tensor_mutable_data(ext_output(call, "y"), EXT_FLOAT64);
  for (int64_t i = 0; i < ext_dim(call, "N"); i++) y[i] = FACTOR * x[i] * x[i];
  return EXT_OK;
}

EXT_OP(square) = {
    .inputs = "x: float64[N]", .attrs = ATTRS, .outputs = "y: float64[N]", .cpu = square_cpu};

static ext_status square_grad_cpu(ext_call *call) {
  const double *kept = ext_tensor_data(ext_input(call, KEPT), EXT_FLOAT64);
  const double *y_grad = ext_tensor_data(ext_input(call, "y_grad"), EXT_FLOAT64);
  double *x_grad = ext_tensor_mutable_data(ext_output(call, "x_grad"), EXT_FLOAT64);
  for (int64_t i = 0; i < ext_dim(call, "N"); i++) x_grad[i] = SLOPE(kept[i]) * y_grad[i];
  return EXT_OK;
}

EXT_OP(square_grad) = {
    .inputs = KEPT ": float64[N], y_grad: float64[N]",
    .outputs = "x_grad: float64[N]",
    .cpu = square_grad_cpu,
};
