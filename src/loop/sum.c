#include "loop/sum.h"

#include "cuda/gpu.h"

enum { GRAIN = 32768 / SUM_FAN, STRIP = 1024 /* sums that stay in the L1 cache */ };

EXT_INLINE void add_strip(ext_dtype dtype, const sum_pass *pass, int64_t row, int64_t column,
                          int64_t count) {
  int64_t from = row * pass->length + column, to = row * pass->width + column;
  int64_t size = dtype == EXT_FLOAT32 ? sizeof(float) : sizeof(double);
  memcpy((char *)pass->out + to * size, (const char *)pass->in + from * size,
         (size_t)(count * size));
  for (int64_t step = pass->width; column + step < pass->length; step += pass->width) {
    int64_t present = ext_min(count, pass->length - column - step);
    for (int64_t i = 0; i < present; i++) {
      if (dtype == EXT_FLOAT32) {
        ((float *)pass->out)[to + i] += ((const float *)pass->in)[from + step + i];
      } else {
        ((double *)pass->out)[to + i] += ((const double *)pass->in)[from + step + i];
      }
    }
  }
}

static ext_status add_range(int64_t begin, int64_t end, void *context) {
  const sum_pass *pass = context;
  while (begin < end) {
    int64_t row = begin / pass->width, column = begin % pass->width;
    int64_t count = ext_min(STRIP, ext_min(end - begin, pass->width - column));
    if (pass->dtype == EXT_FLOAT32) {
      add_strip(EXT_FLOAT32, pass, row, column, count);
    } else {
      add_strip(EXT_FLOAT64, pass, row, column, count);
    }
    begin += count;
  }
  return EXT_OK;
}

static ext_status run_pass(ext_place place, sum_pass pass) {
#ifdef EXT_WITH_CUDA
  if (place_is_gpu(place)) {
    sum_launch(&pass, place_stream(place));
    return gpu_launch_status();
  }
#endif
  (void)place;
  return ext_parallel_for(pass.rows * pass.width, GRAIN, add_range, &pass);
}

ext_status sum_dims(ext_place place, ext_dtype dtype, int ndim, const int64_t *shape,
                    const int64_t *kept, char **data, char *spare) {
  int64_t outer = 1, inner = 1;
  if (dtype == EXT_COMPLEX64 || dtype == EXT_COMPLEX128) {
    dtype = dtype == EXT_COMPLEX64 ? EXT_FLOAT32 : EXT_FLOAT64;
    inner = 2;
  }
  if (dtype != EXT_FLOAT32 && dtype != EXT_FLOAT64)
    return ext_fail(EXT_WRONG_TYPE, "a gradient in %s can't be summed", ext_dtype_name(dtype));
  for (int d = 0; d < ndim; d++) inner *= shape[d];
  /* Outermost first, since those passes have the longest runs, and leave less for the others. */
  for (int d = 0; d < ndim; d++) {
    int64_t terms = 1;
    for (; d < ndim && kept[d] == 1; d++) terms *= shape[d];
    inner /= terms;
    while (terms > 1) {
      int64_t sums = ext_ceil_div(terms, SUM_FAN);
      EXT_TRY(run_pass(place, (sum_pass){*data, spare, outer, terms * inner, sums * inner, dtype}));
      char *written = spare;
      spare = *data;
      *data = written;
      terms = sums;
    }
    if (d == ndim) break;
    outer *= shape[d];
    inner /= shape[d];
  }
  return EXT_OK;
}
