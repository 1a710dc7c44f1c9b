/* Ops with gradients, in each form that autograd must follow. */
#include <ext_tensor.h>
#include <ext_tensor/shape.h>
#include <math.h>

static const double *input(ext_call *call, const char *name) {
  return ext_tensor_data(ext_input(call, name), EXT_FLOAT64);
}

static double *written(ext_tensor *tensor) {
  return tensor ? ext_tensor_mutable_data(tensor, EXT_FLOAT64) : NULL;
}

/* ---- Two outputs, of which the gradient reads one; and an input with no gradient ---- */

static ext_status grow_cpu(ext_call *call) {
  const double *x = input(call, "x"), *shift = input(call, "shift");
  double *y = written(ext_output(call, "y")), *twice = written(ext_output(call, "twice"));
  for (int64_t i = 0; i < ext_dim(call, "N"); i++) {
    if (y) y[i] = exp(x[i] + shift[i]);
    if (twice) twice[i] = 2 * x[i];
  }
  return EXT_OK;
}

EXT_OP(grow) = {
    .inputs = "x: float64[N], shift: float64[N]",
    .outputs = "y: optional float64[N], twice: optional float64[N]",
    .cpu = grow_cpu,
};

static ext_status grow_grad_cpu(ext_call *call) {
  const double *y = input(call, "y"), *y_grad = input(call, "y_grad");
  const double *twice_grad = input(call, "twice_grad");
  double *x_grad = written(ext_output(call, "x_grad"));
  for (int64_t i = 0; i < ext_dim(call, "N"); i++) x_grad[i] = y[i] * y_grad[i] + 2 * twice_grad[i];
  return EXT_OK;
}

EXT_OP(grow_grad) = {
    .inputs = "y: float64[N], y_grad: float64[N], twice_grad: float64[N]",
    .outputs = "x_grad: float64[N]",
    .cpu = grow_grad_cpu,
};

/* ---- A list of outputs ---- */

static ext_status two_parts_cpu(ext_call *call) {
  for (int64_t k = 0, length = ext_dim(call, "L"); k < 2; k++) {
    double *part = written(ext_outputs(call, "parts")[k]);
    for (int64_t i = 0; part && i < length; i++) part[i] = input(call, "x")[k * length + i];
  }
  return EXT_OK;
}

EXT_OP(two_parts) = {
    .inputs = "x: float64[2 * L]",
    .outputs = "parts: list(2) optional float64[L]",
    .cpu = two_parts_cpu,
};

static ext_status two_parts_grad_cpu(ext_call *call) {
  double *x_grad = written(ext_output(call, "x_grad"));
  for (int64_t k = 0, length = ext_dim(call, "L"); k < 2; k++) {
    const double *part = ext_tensor_data(ext_inputs(call, "parts_grad")[k], EXT_FLOAT64);
    for (int64_t i = 0; i < length; i++) x_grad[k * length + i] = part[i];
  }
  return EXT_OK;
}

EXT_OP(two_parts_grad) = {
    .inputs = "parts_grad: list(2) float64[L]",
    .outputs = "x_grad: float64[2 * L]",
    .cpu = two_parts_grad_cpu,
};

/* ---- A size that depends on the data ---- */

static ext_status above_cpu(ext_call *call) {
  const double *x = input(call, "x");
  int64_t count = 0, size = ext_dim(call, "N");
  for (int64_t i = 0; i < size; i++) count += x[i] > 0;
  EXT_TRY(ext_tensor_reshape(ext_output(call, "y"), 1, &count));
  double *y = written(ext_output(call, "y"));
  for (int64_t i = 0; y && i < size; i++) {
    if (x[i] > 0) *y++ = x[i];
  }
  return EXT_OK;
}

EXT_OP(above) = {.inputs = "x: float64[N]", .outputs = "y: float64[?]", .cpu = above_cpu};

static ext_status above_grad_cpu(ext_call *call) {
  const double *x = input(call, "x"), *y_grad = input(call, "y_grad");
  double *x_grad = written(ext_output(call, "x_grad"));
  for (int64_t i = 0; i < ext_dim(call, "N"); i++) x_grad[i] = x[i] > 0 ? *y_grad++ : 0;
  return EXT_OK;
}

EXT_OP(above_grad) = {
    .inputs = "x: float64[N], y_grad: float64[_]",
    .outputs = "x_grad: float64[N]",
    .cpu = above_grad_cpu,
};

/* ---- Shape rules that read a size as an extent, and as a number ---- */

static ext_status ones(ext_call *call) { return ext_tensor_fill(ext_output(call, "y"), 1); }

static ext_status squared_shape(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x");
  int64_t how = ext_attr_int(call, "how");
  ext_extent size = how == 0   ? ext_extent_named(call, "N")
                    : how == 1 ? ext_extent_of(ext_dim(call, "N"))
                    : how == 2 ? ext_extent_of(ext_tensor_shape(x)[0])
                               : ext_extent_of(ext_tensor_size(x));
  size = ext_extent_mul(call, size, size);
  return ext_set_output_shape(call, "y", 1, &size);
}

EXT_OP(squared) = {
    .inputs = "x: shape float64[N]",
    .attrs = "how: named | dim | shape | size",
    .outputs = "y: float64[*]",
    .cpu = ones,
    .shape = squared_shape,
};

/* ---- Tells which of its inputs came with values ---- */

static ext_status readable_cpu(ext_call *call) {
  bool *y = ext_tensor_mutable_data(ext_output(call, "y"), EXT_BOOL);
  y[0] = input(call, "a") != NULL;
  y[1] = input(call, "b") != NULL;
  for (int k = 0; k < 2; k++)
    y[2 + k] = ext_tensor_data(ext_inputs(call, "cs")[k], EXT_FLOAT64) != NULL;
  return EXT_OK;
}

EXT_OP(readable) = {
    .inputs =
        "a: float64[N] read for first | second, b: float64[N] read if mode is up, "
        "cs: list(K) float64[N] read if modes is up | down",
    .attrs = "mode: up/high | down, modes: list(K) up | down | level",
    .outputs = "y: bool[4], first: optional float64[0], second: optional float64[0]",
    .cpu = readable_cpu,
};
