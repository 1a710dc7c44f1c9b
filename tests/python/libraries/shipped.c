/* The kinds of op that people ship, with naive kernels. The C tests load these too. */
#include "shipped.h"

#include <ext_tensor/numeric.h>
#include <ext_tensor/shape.h>
#include <inttypes.h>
#include <math.h>

ext_status describe_bad_position(ext_fault fault) {
  return ext_fail(EXT_OUT_OF_RANGE, "positions[%" PRId64 "] is %" PRId64 ", but there are %" PRId64,
                  fault.values[0], fault.values[1], fault.values[2]);
}

static ext_status write_rows(ext_call *call, const ext_tensor *rows, ext_tensor *cache) {
  ext_dtype dtype = ext_type(call, "T");
  const int64_t *positions = ext_tensor_data(ext_input(call, "positions"), EXT_INT64);
  const int64_t *strides = ext_tensor_strides(cache);
  const void *from = ext_tensor_data(rows, dtype);
  void *to = ext_tensor_mutable_strided_data(cache, dtype);
  int64_t width = ext_dim(call, "H"), room = ext_dim(call, "S");
  for (int64_t n = 0; n < ext_dim(call, "N"); n++) {
    if (positions[n] < 0 || positions[n] >= room)
      return describe_bad_position((ext_fault){{n, positions[n], room}});
    for (int64_t h = 0; h < width; h++) {
      ext_set_float_at(to, dtype, positions[n] * strides[0] + h * strides[1],
                       ext_float_at(from, dtype, n * width + h));
    }
  }
  return EXT_OK;
}

static ext_status kv_write_cpu(ext_call *call) {
  EXT_TRY(write_rows(call, ext_input(call, "keys"), ext_output(call, "key_cache")));
  return write_rows(call, ext_input(call, "values"), ext_output(call, "value_cache"));
}

EXT_OP(kv_write) = {
    .doc = "Writes each token's key and value to its position.",
    .inputs =
        "keys: T[N, H], values: T[N, H], key_cache: mut strided T[S, H], "
        "value_cache: mut strided T[S, H], positions: int64[N]",
    .types = "T: float16 | bfloat16 | float32",
    .cpu = kv_write_cpu,
    .gpu = EXT_GPU(kv_write_gpu),
};

EXT_INLINE ext_status add_rms_norm_as(ext_dtype dtype, ext_call *call) {
  void *x = ext_tensor_mutable_data(ext_output(call, "x"), dtype);
  void *residual = ext_tensor_mutable_data(ext_output(call, "residual"), dtype);
  const void *weight =
      ext_input(call, "weight") ? ext_tensor_data(ext_input(call, "weight"), dtype) : NULL;
  int64_t width = ext_dim(call, "H"), size = ext_tensor_size(ext_input(call, "x"));
  for (int64_t row = 0; row < size; row += width) {
    float squares = 0;
    for (int64_t i = row; i < row + width; i++) {
      ext_set_float_at(residual, dtype, i,
                       ext_float_at(residual, dtype, i) + ext_float_at(x, dtype, i));
      squares += ext_float_at(residual, dtype, i) * ext_float_at(residual, dtype, i);
    }
    float scale = 1 / sqrtf(squares / (float)width + (float)ext_attr_float(call, "eps"));
    for (int64_t h = 0; h < width; h++) {
      float gain = weight ? ext_float_at(weight, dtype, h) : 1;
      ext_set_float_at(x, dtype, row + h, ext_float_at(residual, dtype, row + h) * scale * gain);
    }
  }
  return EXT_OK;
}

static ext_status add_rms_norm_cpu(ext_call *call) {
  ext_dtype dtype = ext_type(call, "T");
  return EXT_DISPATCH_FLOAT(dtype, add_rms_norm_as, call);
}

EXT_OP(add_rms_norm) = {
    .doc = "Adds x to residual, and leaves the normalised sum in x.",
    .inputs = "x: mut T[..., H], residual: mut T[..., H], weight: optional T[H]",
    .attrs = "eps: float = 1e-6",
    .types = "T: float16 | bfloat16 | float32",
    .cpu = add_rms_norm_cpu,
    .gpu = EXT_GPU(add_rms_norm_gpu),
};

static ext_status silu_and_mul_range(int64_t begin, int64_t end, void *call) {
  ext_dtype dtype = ext_type(call, "T");
  const void *x = ext_tensor_data(ext_input(call, "x"), dtype);
  void *y = ext_tensor_mutable_data(ext_output(call, "y"), dtype);
  for (int64_t i = begin, width = ext_dim(call, "D"); i < end; i++) {
    int64_t at = i + i / width * width;
    float gate = ext_float_at(x, dtype, at);
    ext_set_float_at(y, dtype, i, gate / (1 + expf(-gate)) * ext_float_at(x, dtype, at + width));
  }
  return EXT_OK;
}

static ext_status silu_and_mul_cpu(ext_call *call) {
  return ext_parallel_for(ext_tensor_size(ext_output(call, "y")), 64, silu_and_mul_range, call);
}

EXT_OP(silu_and_mul) = {
    .inputs = "x: T[..., 2 * D]",
    .outputs = "y: T[..., D]",
    .types = "T: float16 | bfloat16 | float32",
    .cpu = silu_and_mul_cpu,
    .gpu = EXT_GPU(silu_and_mul_gpu),
};

static ext_status roi_crop_cpu(ext_call *call) {
  const float *image = ext_tensor_data(ext_input(call, "image"), EXT_FLOAT32);
  const int64_t *corner = ext_tensor_data(ext_input(call, "corners"), EXT_INT64);
  float *y = ext_tensor_mutable_data(ext_output(call, "y"), EXT_FLOAT32);
  int64_t height = ext_dim(call, "H"), width = ext_dim(call, "W");
  int64_t rows = ext_dim(call, "pooled_h"), columns = ext_attr_int(call, "pooled_w");
  for (int64_t k = 0; k < ext_dim(call, "K"); k++, corner += 2) {
    for (int64_t i = 0; i < ext_dim(call, "C") * rows * columns; i++) {
      int64_t channel = i / (rows * columns), row = corner[0] + i / columns % rows;
      *y++ = image[(channel * height + row) * width + corner[1] + i % columns];
    }
  }
  return EXT_OK;
}

EXT_OP(roi_crop) = {
    .inputs = "image: float32[C, H, W], corners: int64[K, 2]",
    .attrs = "pooled_h: int, pooled_w: int = 1",
    .outputs = "y: float32[K, C, pooled_h, pooled_w]",
    .cpu = roi_crop_cpu,
};

/* Copies consecutive ranges of x to the wanted pieces, on either device. */
static ext_status copy_pieces(ext_call *call, int64_t count, int64_t length,
                              const int64_t *lengths) {
  ext_tensor *const *pieces = ext_outputs(call, "pieces");
  for (int64_t k = 0, start = 0, step = 1; k < count; k++, start += length) {
    if (lengths) length = lengths[k];
    if (!pieces[k]) continue;
    ext_tensor *view = ext_tensor_view(ext_input(call, "x"), 1, &length, &step, start);
    ext_status status = view ? ext_tensor_copy_from(pieces[k], view) : ext_last_status();
    ext_tensor_release(view);
    EXT_TRY(status);
  }
  return EXT_OK;
}

static ext_status chunk_anywhere(ext_call *call) {
  return copy_pieces(call, ext_dim(call, "count"), ext_dim(call, "L"), NULL);
}

EXT_OP(chunk) = {
    .inputs = "x: T[count * L]",
    .attrs = "count: int",
    .outputs = "pieces: list(count <= 64) optional T[L]",
    .types = "T: any",
    .cpu = chunk_anywhere,
    .gpu = EXT_GPU(chunk_anywhere),
};

static ext_status split_shape(ext_call *call) {
  ext_extent total = ext_extent_of(0);
  for (int64_t k = 0; k < ext_dim(call, "K"); k++) {
    ext_extent length = ext_extent_of(ext_attr_ints(call, "lengths")[k]);
    EXT_TRY(ext_set_entry_shape(call, "pieces", k, 1, &length));
    total = ext_extent_add(call, total, length);
  }
  if (ext_extent_match(call, total, ext_extent_at(call, ext_input(call, "x"), 0))) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT, "the lengths add up to %s, but x has shape %s",
                  ext_extent_text(total).chars, ext_shape_text(ext_input(call, "x")).chars);
}

static ext_status split_anywhere(ext_call *call) {
  return copy_pieces(call, ext_dim(call, "K"), 0, ext_attr_ints(call, "lengths"));
}

EXT_OP(split) = {
    .inputs = "x: T[_]",
    .attrs = "lengths: list(K) int",
    .outputs = "pieces: list(K) T[*]",
    .types = "T: any",
    .cpu = split_anywhere,
    .gpu = EXT_GPU(split_anywhere),
    .shape = split_shape,
};

static ext_status sgd_step_shape(ext_call *call) {
  for (int64_t k = 0; k < ext_dim(call, "N"); k++) {
    if (!ext_extent_match(call, ext_extent_product(call, ext_inputs(call, "params")[k], 0),
                          ext_extent_product(call, ext_inputs(call, "grads")[k], 0)))
      return ext_fail(EXT_INVALID_ARGUMENT, "grads[%" PRId64 "] has the wrong size", k);
  }
  return EXT_OK;
}

static ext_status sgd_step_cpu(ext_call *call) {
  float rate = (float)ext_attr_float(call, "rate");
  for (int64_t k = 0; k < ext_dim(call, "N"); k++) {
    ext_tensor *param = ext_outputs(call, "params")[k];
    float *values = ext_tensor_mutable_data(param, EXT_FLOAT32);
    const float *grad = ext_tensor_data(ext_inputs(call, "grads")[k], EXT_FLOAT32);
    for (int64_t i = 0; i < ext_tensor_size(param); i++) values[i] -= rate * grad[i];
  }
  return EXT_OK;
}

EXT_OP(sgd_step) = {
    .inputs = "params: list(N) mut float32[*], grads: list(N) float32[*]",
    .attrs = "rate: float",
    .cpu = sgd_step_cpu,
    .gpu = EXT_GPU(sgd_step_gpu),
    .shape = sgd_step_shape,
};

static ext_status positives_cpu(ext_call *call) {
  const float *x = ext_tensor_data(ext_input(call, "x"), EXT_FLOAT32);
  int64_t length = ext_dim(call, "N"), count = 0;
  int64_t *found = ext_scratch(call, (size_t)length * sizeof *found);
  if (!found) return ext_last_status();
  for (int64_t i = 0; i < length; i++) {
    if (x[i] > 0) found[count++] = i;
  }
  ext_tensor *kept = ext_output(call, "kept"), *values = ext_output(call, "values");
  EXT_TRY(ext_tensor_reshape(kept, 1, &count));
  memcpy(ext_tensor_mutable_data(kept, EXT_INT64), found, (size_t)count * sizeof *found);
  if (!values) return EXT_OK;
  EXT_TRY(ext_tensor_reshape(values, 1, &count));
  float *to = ext_tensor_mutable_data(values, EXT_FLOAT32);
  for (int64_t i = 0; i < count; i++) to[i] = x[found[i]];
  return EXT_OK;
}

EXT_OP(positives) = {
    .inputs = "x: float32[N]",
    .outputs = "kept: int64[?], values: optional float32[?]",
    .cpu = positives_cpu,
    .gpu = EXT_GPU(positives_gpu),
};

static ext_status ones_like_anywhere(ext_call *call) {
  return ext_tensor_fill(ext_output(call, "y"), 1);
}

EXT_OP(ones_like) = {
    .doc = "Ones in the shape and dtype of x, on the place of `beside` if that is given.",
    .inputs = "x: shape T[...], beside: optional any[*]",
    .outputs = "y: T[...]",
    .types = "T: any",
    .cpu = ones_like_anywhere,
    .gpu = EXT_GPU(ones_like_anywhere),
};
