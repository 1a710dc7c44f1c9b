/* Ops whose samples are independent, in each form that rows and pointwise ops may be declared in.
 * The kernels are as plain as can be: they go element by element, in doubles. */
#include <ext_tensor/numeric.h>
#include <math.h>
#include <stdatomic.h>

#define FLOATS "T: float16 | bfloat16 | float32 | float64"

static atomic_int kernel_runs;

static ext_status take_run_count(ext_call *call) {
  return ext_tensor_fill(ext_output(call, "count"), atomic_exchange(&kernel_runs, 0));
}

EXT_OP(runs) = {
    .doc = "How many kernels have run since this was last asked.",
    .outputs = "count: int32[]",
    .cpu = take_run_count,
};

/* The offset of the element that `tensor` has at a row-major index of `loop`, to which it
 * broadcasts. */
static int64_t offset_of(const ext_tensor *tensor, const ext_tensor *loop, int64_t index) {
  int64_t offset = 0;
  for (int d = ext_tensor_ndim(loop) - 1, own = ext_tensor_ndim(tensor) - 1; own >= 0; d--, own--) {
    int64_t size = ext_tensor_shape(loop)[d];
    if (ext_tensor_shape(tensor)[own] != 1)
      offset += index % size * ext_tensor_strides(tensor)[own];
    index /= size;
  }
  return offset;
}

/* An absent tensor reads as 0. */
static double load_in(const ext_tensor *tensor, const ext_tensor *loop, int64_t index) {
  if (!tensor) return 0;
  const void *data = ext_tensor_strided_data(tensor, ext_tensor_dtype(tensor));
  int64_t at = offset_of(tensor, loop, index);
  switch (ext_tensor_dtype(tensor)) {
    case EXT_BOOL: return ((const bool *)data)[at];
    case EXT_INT64: return (double)((const int64_t *)data)[at];
    case EXT_FLOAT16: return ext_float16_to_float(((const ext_float16 *)data)[at]);
    case EXT_BFLOAT16: return ext_bfloat16_to_float(((const ext_bfloat16 *)data)[at]);
    case EXT_FLOAT32: return ((const float *)data)[at];
    default: return ((const double *)data)[at];
  }
}

static double load(const ext_tensor *tensor, int64_t index) {
  return load_in(tensor, tensor, index);
}

/* An unwanted tensor is skipped. */
static void store(ext_tensor *tensor, int64_t index, double value) {
  if (!tensor) return;
  void *data = ext_tensor_mutable_strided_data(tensor, ext_tensor_dtype(tensor));
  int64_t at = offset_of(tensor, tensor, index);
  switch (ext_tensor_dtype(tensor)) {
    case EXT_BOOL: ((bool *)data)[at] = value != 0; break;
    case EXT_INT8: ((int8_t *)data)[at] = (int8_t)value; break;
    case EXT_FLOAT16: ((ext_float16 *)data)[at] = ext_float16_from_float((float)value); break;
    case EXT_BFLOAT16: ((ext_bfloat16 *)data)[at] = ext_bfloat16_from_float((float)value); break;
    case EXT_FLOAT32: ((float *)data)[at] = (float)value; break;
    default: ((double *)data)[at] = value;
  }
}

/* A gradient that is being summed, in row-major order. `totals` is NULL if it is unwanted. */
typedef struct sum {
  ext_tensor *gradient;
  double *totals;
} sum;

static sum start_sum(ext_call *call, const char *name) {
  sum s = {ext_output(call, name), NULL};
  if (s.gradient)
    s.totals = ext_scratch(call, (size_t)ext_tensor_size(s.gradient) * sizeof(double));
  for (int64_t i = 0; s.totals && i < ext_tensor_size(s.gradient); i++) s.totals[i] = 0;
  return s;
}

static void add_term(sum s, const ext_tensor *loop, int64_t index, double term) {
  int64_t at = 0, step = 1;
  if (!s.totals) return;
  for (int d = ext_tensor_ndim(loop) - 1, own = ext_tensor_ndim(s.gradient) - 1; own >= 0;
       d--, own--) {
    int64_t size = ext_tensor_shape(s.gradient)[own];
    at += index % ext_tensor_shape(loop)[d] % size * step;
    index /= ext_tensor_shape(loop)[d];
    step *= size;
  }
  s.totals[at] += term;
}

static void finish_sum(sum s) {
  for (int64_t i = 0; s.totals && i < ext_tensor_size(s.gradient); i++)
    store(s.gradient, i, s.totals[i]);
}

/* ---- Rows ---- */

static ext_status norm(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x"), *weight = ext_input(call, "weight");
  ext_tensor *stats = ext_output(call, "row_stats");
  int64_t width = ext_dim(call, "H");
  kernel_runs++;
  if (stats && width == 0) return ext_tensor_fill(stats, 0);
  for (int64_t first = 0; first < ext_tensor_size(x); first += width) {
    double squares = 0;
    for (int64_t c = 0; c < width; c++) squares += pow(load(x, first + c), 2);
    double mean = squares / (double)width, factor = 1 / sqrt(mean + ext_attr_float(call, "eps"));
    store(stats, 2 * (first / width), mean);
    store(stats, 2 * (first / width) + 1, factor);
    for (int64_t c = 0; c < width; c++) {
      double y = load(x, first + c) * factor * load(weight, c) + load(ext_input(call, "bias"), c);
      store(ext_output(call, "y"), first + c, y);
    }
  }
  return EXT_OK;
}

EXT_OP(norm) = {
    .inputs = "x: strided T[..., H], weight: strided T[H], bias: strided optional T[H]",
    .attrs = "eps: float = 0.25",
    .outputs = "y: T[..., H], row_stats: saved optional float32 | float64[..., 2]",
    .types = FLOATS,
    .cpu = norm,
    .flags = EXT_OP_ROWWISE,
};

static ext_status norm_grad(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x"), *weight = ext_input(call, "weight");
  const ext_tensor *y_grad = ext_input(call, "y_grad");
  ext_tensor *x_grad = ext_output(call, "x_grad");
  sum weight_grad = start_sum(call, "weight_grad"), bias_grad = start_sum(call, "bias_grad");
  int64_t width = ext_dim(call, "H");
  kernel_runs++;
  for (int64_t first = 0; first < ext_tensor_size(x); first += width) {
    double factor = load(ext_input(call, "row_stats"), 2 * (first / width) + 1), along = 0;
    for (int64_t c = 0; x_grad && c < width; c++)
      along += load(y_grad, first + c) * load(weight, c) * load(x, first + c) / (double)width;
    for (int64_t c = 0, i = first; c < width; c++, i++) {
      add_term(weight_grad, x, i, load(y_grad, i) * load(x, i) * factor);
      add_term(bias_grad, x, i, load(y_grad, i));
      if (!x_grad) continue;
      store(x_grad, i,
            factor * (load(y_grad, i) * load(weight, c) - load(x, i) * along * factor * factor));
    }
  }
  finish_sum(weight_grad);
  finish_sum(bias_grad);
  return EXT_OK;
}

EXT_OP(norm_grad) = {
    .inputs =
        "x: strided T[..., H], weight: strided T[H] read for x_grad, "
        "bias: shape optional T[H], row_stats: strided float32 | float64[..., 2], "
        "y_grad: strided T[..., H]",
    .outputs = "x_grad: optional T[..., H], weight_grad: optional T[H], bias_grad: optional T[H]",
    .types = FLOATS,
    .cpu = norm_grad,
    .flags = EXT_OP_ROWWISE,
};

static ext_status gated(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x"), *gate = ext_input(call, "gate");
  const ext_tensor *keep = ext_input(call, "keep"), *scale = ext_input(call, "scale");
  kernel_runs++;
  for (int64_t i = 0; i < ext_tensor_size(x); i++) {
    double factor = load(scale, i / ext_dim(call, "H")) * (1 + load(gate, i));
    store(ext_output(call, "y"), i, load(keep, i) ? load(x, i) * factor : 0);
  }
  return EXT_OK;
}

EXT_OP(gated) = {
    .doc = "keep ? x * scale * (1 + gate) : 0",
    .inputs =
        "keep: broadcast bool[..., H], x: strided T[..., H], scale: broadcast T[...], "
        "gate: optional broadcast T[..., H]",
    .outputs = "y: T[..., H]",
    .types = FLOATS,
    .cpu = gated,
    .flags = EXT_OP_ROWWISE,
};

static ext_status gated_grad(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x"), *gate = ext_input(call, "gate");
  const ext_tensor *scale = ext_input(call, "scale");
  sum scale_grad = start_sum(call, "scale_grad"), gate_grad = start_sum(call, "gate_grad");
  ext_tensor *x_grad = ext_output(call, "x_grad");
  kernel_runs++;
  for (int64_t i = 0; i < ext_tensor_size(x); i++) {
    int64_t row = i / ext_dim(call, "H");
    double kept = load(ext_input(call, "keep"), i) ? load(ext_input(call, "y_grad"), i) : 0;
    if (x_grad) store(x_grad, i, kept * load(scale, row) * (1 + load(gate, i)));
    if (scale_grad.totals)
      add_term(scale_grad, scale, row, kept * load(x, i) * (1 + load(gate, i)));
    if (gate_grad.totals) add_term(gate_grad, x, i, kept * load(x, i) * load(scale, row));
  }
  finish_sum(scale_grad);
  finish_sum(gate_grad);
  return EXT_OK;
}

EXT_OP(gated_grad) = {
    .inputs =
        "keep: broadcast bool[..., H], x: strided T[..., H] read for scale_grad | gate_grad, "
        "scale: broadcast T[...] read for x_grad | gate_grad, "
        "gate: optional broadcast T[..., H] read for x_grad | scale_grad, "
        "y_grad: strided T[..., H]",
    .outputs =
        "x_grad: optional T[..., H], scale_grad: optional broadcast T[...], "
        "gate_grad: optional broadcast T[..., H]",
    .types = FLOATS,
    .cpu = gated_grad,
    .flags = EXT_OP_ROWWISE,
};

static ext_status skip(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x");
  kernel_runs++;
  for (int64_t i = 0; i < ext_tensor_size(x); i++) {
    double total = load(x, i) + load(ext_input(call, "residual"), i);
    store(ext_output(call, "total"), i, total);
    store(ext_output(call, "y"), i, total * load_in(ext_input(call, "weight"), x, i));
  }
  return EXT_OK;
}

EXT_OP(skip) = {
    .doc = "total = x + residual, and y = total * weight",
    .inputs = "x: strided T[..., H], residual: strided T[..., H], weight: strided T[H]",
    .outputs = "y: T[..., H], total: T[..., H]",
    .types = FLOATS,
    .cpu = skip,
    .flags = EXT_OP_ROWWISE,
};

static ext_status skip_grad(ext_call *call) {
  const ext_tensor *total = ext_input(call, "total"), *y_grad = ext_input(call, "y_grad");
  sum weight_grad = start_sum(call, "weight_grad");
  kernel_runs++;
  for (int64_t i = 0; i < ext_tensor_size(total); i++) {
    double through_y = load(y_grad, i) * load_in(ext_input(call, "weight"), total, i);
    store(ext_output(call, "x_grad"), i, through_y + load(ext_input(call, "total_grad"), i));
    if (y_grad) add_term(weight_grad, total, i, load(y_grad, i) * load(total, i));
  }
  finish_sum(weight_grad);
  return EXT_OK;
}

EXT_OP(skip_grad) = {
    .inputs =
        "x: shape T[..., H], residual: shape T[..., H], weight: strided T[H], "
        "total: strided T[..., H], y_grad: strided optional T[..., H], "
        "total_grad: strided optional T[..., H]",
    .outputs =
        "x_grad: optional T[..., H], residual_grad: optional T[..., H] = x_grad, "
        "weight_grad: optional T[H]",
    .types = FLOATS,
    .cpu = skip_grad,
    .flags = EXT_OP_ROWWISE,
};

static ext_status shift_each(ext_call *call) {
  const ext_tensor *shift = ext_input(call, "shift");
  kernel_runs++;
  for (int64_t k = 0; k < ext_dim(call, "N"); k++) {
    for (int64_t i = 0; i < ext_tensor_size(shift); i++)
      store(ext_outputs(call, "ys")[k], i, load(ext_inputs(call, "xs")[k], i) + load(shift, i));
  }
  return EXT_OK;
}

EXT_OP(shift_each) = {
    .doc = "It has lists, and a dim before the samples.",
    .inputs = "xs: list(N) T[C, ...], shift: broadcast T[C, ...]",
    .outputs = "ys: list(N) T[C, ...]",
    .types = FLOATS,
    .cpu = shift_each,
    .flags = EXT_OP_ROWWISE,
};

static ext_status decay(ext_call *call) {
  ext_tensor *state = ext_output(call, "state");
  kernel_runs++;
  for (int64_t i = 0; i < ext_tensor_size(state); i++) {
    double kept = load(state, i) * load_in(ext_input(call, "rate"), state, i);
    store(state, i, kept + load(ext_input(call, "x"), i));
  }
  return EXT_OK;
}

EXT_OP(decay) = {
    .doc = "state = state * rate + x",
    .inputs = "state: strided mut T[..., H], x: strided T[..., H], rate: strided T[H]",
    .types = FLOATS,
    .cpu = decay,
    .flags = EXT_OP_ROWWISE,
};

static ext_status signs(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x");
  ext_tensor *size = ext_output(call, "size");
  int64_t width = ext_dim(call, "H");
  kernel_runs++;
  for (int64_t row = 0; row < ext_tensor_size(size); row++) {
    double largest = 0;
    for (int64_t i = row * width; i < (row + 1) * width; i++) {
      largest = fmax(largest, fabs(load(x, i)));
      store(ext_output(call, "sign"), i, load(x, i) < 0 ? -1 : 1);
    }
    store(size, row, largest);
  }
  return EXT_OK;
}

EXT_OP(signs) = {
    .doc = "Quantizes each row to one bit. It has no gradient op.",
    .inputs = "x: strided T[..., H]",
    .outputs = "sign: nograd T[..., H], size: nograd float32 | float64[...]",
    .types = FLOATS,
    .cpu = signs,
    .flags = EXT_OP_ROWWISE,
};

/* ---- Pointwise ---- */

static ext_status blend(ext_call *call) {
  ext_tensor *y = ext_output(call, "y");
  kernel_runs++;
  for (int64_t i = 0; i < ext_tensor_size(y); i++) {
    double total = load_in(ext_input(call, "a"), y, i) + load_in(ext_input(call, "b"), y, i);
    double shifted =
        total * load(ext_input(call, "alpha"), 0) + load_in(ext_input(call, "bias"), y, i);
    store(y, i, shifted);
    store(ext_output(call, "grown"), i, exp(total / 4));
    store(ext_output(call, "positive"), i, total > 0);
  }
  return EXT_OK;
}

EXT_OP(blend) = {
    .doc = "y = (a + b) * alpha + bias, grown = exp((a + b) / 4), and positive = a + b > 0",
    .inputs = "a: strided T[*], b: strided T[*], alpha: strided T[], bias: strided optional T[*]",
    .outputs = "y: T[*], grown: float32 | float64[*], positive: nograd bool[*]",
    .types = FLOATS,
    .cpu = blend,
    .flags = EXT_OP_POINTWISE | EXT_OP_ROWWISE,
};

static ext_status blend_grad(ext_call *call) {
  const ext_tensor *grown = ext_input(call, "grown");
  sum sums[] = {start_sum(call, "a_grad"), start_sum(call, "b_grad"), start_sum(call, "alpha_grad"),
                start_sum(call, "bias_grad")};
  kernel_runs++;
  for (int64_t i = 0; i < ext_tensor_size(grown); i++) {
    double y_grad = load_in(ext_input(call, "y_grad"), grown, i);
    double total_grad = y_grad * load(ext_input(call, "alpha"), 0) +
                        load_in(ext_input(call, "grown_grad"), grown, i) * load(grown, i) / 4;
    add_term(sums[0], grown, i, total_grad);
    add_term(sums[1], grown, i, total_grad);
    add_term(sums[3], grown, i, y_grad);
    if (!sums[2].totals) continue;
    double total =
        load_in(ext_input(call, "a"), grown, i) + load_in(ext_input(call, "b"), grown, i);
    add_term(sums[2], grown, i, y_grad * total);
  }
  for (int k = 0; k < 4; k++) finish_sum(sums[k]);
  return EXT_OK;
}

EXT_OP(blend_grad) = {
    .inputs =
        "a: strided T[*] read for alpha_grad, b: strided T[*] read for alpha_grad, "
        "alpha: strided T[], bias: shape optional T[*], grown: strided float32 | float64[*], "
        "y_grad: strided optional T[*], grown_grad: strided optional float32 | float64[*]",
    .outputs =
        "a_grad: optional T[*], b_grad: optional T[*] = a_grad, alpha_grad: optional T[], "
        "bias_grad: optional T[*]",
    .types = FLOATS,
    .cpu = blend_grad,
    .flags = EXT_OP_POINTWISE | EXT_OP_ROWWISE,
};

static ext_status momentum(ext_call *call) {
  ext_tensor *p = ext_output(call, "p"), *velocity = ext_output(call, "velocity");
  kernel_runs++;
  for (int64_t i = 0; i < ext_tensor_size(p); i++) {
    double speed = load(velocity, i) / 2 + load_in(ext_input(call, "g"), p, i);
    store(velocity, i, speed);
    store(p, i, load(p, i) - ext_attr_float(call, "rate") * speed);
  }
  return EXT_OK;
}

EXT_OP(momentum) = {
    .inputs = "p: strided mut T[*], velocity: strided mut float32[*], g: strided T[*]",
    .attrs = "rate: float = 0.5",
    .types = FLOATS,
    .cpu = momentum,
    .flags = EXT_OP_POINTWISE | EXT_OP_ROWWISE,
};

static ext_status noisy(ext_call *call) {
  ext_tensor *y = ext_output(call, "y");
  kernel_runs++;
  for (int64_t i = 0; i < ext_tensor_size(y); i++) {
    double noise = fmod(load(ext_input(call, "seed"), 0) + (double)i, 7);
    store(y, i,
          load_in(ext_input(call, "x"), y, i) + load_in(ext_input(call, "bias"), y, i) + noise);
  }
  return EXT_OK;
}

EXT_OP(noisy) = {
    .doc = "x + bias + (seed + the element's index) % 7",
    .inputs = "x: strided T[*], bias: strided T[*], seed: strided int64[]",
    .outputs = "y: T[*]",
    .types = FLOATS,
    .cpu = noisy,
    .flags = EXT_OP_POINTWISE | EXT_OP_ROWWISE | EXT_OP_POSITIONAL,
};

static ext_status add_many(ext_call *call) {
  ext_tensor *y = ext_output(call, "y");
  kernel_runs++;
  for (int64_t i = 0; i < ext_tensor_size(y); i++) {
    double total = 0;
    for (char name[] = "a"; name[0] <= 'l'; name[0]++)
      total += load_in(ext_input(call, name), y, i);
    store(y, i, total);
  }
  return EXT_OK;
}

EXT_OP(add_many) = {
    .doc = "It has more inputs than the shared loops take, and the first may be absent.",
    .inputs =
        "a: optional T[*], b: T[*], c: T[*], d: T[*], e: T[*], f: T[*], g: T[*], h: T[*], "
        "i: T[*], j: T[*], k: T[*], l: T[*]",
    .outputs = "y: T[*]",
    .types = FLOATS,
    .cpu = add_many,
    .flags = EXT_OP_POINTWISE,
};
