/* Converts, fills and adds the arrays of a tile; see arrays.h. */
#include "rows/arrays.h"

#include <ext_tensor/detail/convert.h>
#include <ext_tensor/random.h>
#include <ext_tensor/simd.h>

#include "base/dtype.h"
#include "cast/cast.h"

cast_body_finder EXT_ISA_NAME(find_cast_body);

/* The quick way between float32 and itself or a 16-bit float. Callers give constant dtypes, so each
 * gets a loop of its own. */
EXT_INLINE void move_floats(ext_dtype to_dtype, ext_dtype from_dtype, row_matrix out, row_matrix in,
                            int rows, int64_t count) {
  const int lanes = EXT_F32_LANES;
  for (int64_t r = 0; r < rows; r++) {
    const int64_t to = r * out.pitch, from = r * in.pitch;
    int64_t i = 0;
    for (; i + lanes <= count; i += lanes) {
      const ext_f32v floats = ext_f32v_load(in.data, from_dtype, from + i, lanes);
      ext_f32v_store(out.data, to_dtype, to + i, lanes, floats);
    }
    if (i == count) continue;
    /* A whole vector, where there is padding, is quicker for a stage to read back. */
    const ext_f32v rest = ext_f32v_load(in.data, from_dtype, from + i, count - i);
    ext_f32v_store(out.data, to_dtype, to + i, out.is_padded ? lanes : count - i, rest);
  }
}

/* The general way, with the loop body of src/cast. That takes only whole groups of elements, and
 * float32 in place of a 16-bit float. What doesn't suit it goes through buffers, a group at a
 * time. */
OUT_OF_LINE static void convert_by_cast(ext_dtype to, char *out, ext_dtype from, const char *in,
                                        int64_t count) {
  enum { GROUP = EXT_POINTWISE_LANES };
  ext_pointwise_body *body = EXT_ISA_NAME(find_cast_body)(from, to);
  const cast_pair pair = {from, to};
  const ext_dtype body_from = ext_computing_dtype(from), body_to = ext_computing_dtype(to);
  int64_t done = body_from == from && body_to == to ? count / GROUP * GROUP : 0;
  (void)body(done / GROUP, out, (const void *[]){in}, &pair);
  for (; done < count; done += GROUP) {
    _Alignas(64) char before[GROUP * 8] = {0}, after[GROUP * 8];
    int64_t some = ext_min(GROUP, count - done);
    row_convert(body_from, before, from, in + done * dtype_table[from].size, some);
    (void)body(1, after, (const void *[]){before}, &pair);
    row_convert(to, out + done * dtype_table[to].size, body_to, after, some);
  }
}

OUT_OF_LINE static void convert_one(ext_dtype to, void *out, ext_dtype from, const void *in) {
  ext_cast_element_(to, out, from, in);
}

static void convert_row(ext_dtype to, char *out, ext_dtype from, const char *in, int64_t count) {
  if (to == from && count == 1 && to == EXT_FLOAT32) { /* as a row's statistics are */
    memcpy(out, in, sizeof(float));
  } else if (to == from) {
    memcpy(out, in, (size_t)(count * dtype_table[to].size));
  } else if (count == 1) {
    convert_one(to, out, from, in);
  } else {
    convert_by_cast(to, out, from, in, count);
  }
}

void row_convert_rows(row_matrix out, row_matrix in, int rows, int64_t count) {
  if (out.pitch == count && in.pitch == count) count *= rows, rows = 1;
  if (out.dtype == EXT_FLOAT32 && in.dtype == EXT_BFLOAT16) {
    move_floats(EXT_FLOAT32, EXT_BFLOAT16, out, in, rows, count);
  } else if (out.dtype == EXT_FLOAT32 && in.dtype == EXT_FLOAT16) {
    move_floats(EXT_FLOAT32, EXT_FLOAT16, out, in, rows, count);
  } else if (in.dtype == EXT_FLOAT32 && out.dtype == EXT_BFLOAT16) {
    move_floats(EXT_BFLOAT16, EXT_FLOAT32, out, in, rows, count);
  } else if (in.dtype == EXT_FLOAT32 && out.dtype == EXT_FLOAT16) {
    move_floats(EXT_FLOAT16, EXT_FLOAT32, out, in, rows, count);
  } else if (in.dtype == EXT_FLOAT32 && out.dtype == EXT_FLOAT32 && count > 1) {
    move_floats(EXT_FLOAT32, EXT_FLOAT32, out, in, rows, count);
  } else {
    for (int64_t r = 0; r < rows; r++) {
      convert_row(out.dtype, (char *)out.data + r * out.pitch * dtype_table[out.dtype].size,
                  in.dtype, (const char *)in.data + r * in.pitch * dtype_table[in.dtype].size,
                  count);
    }
  }
}

void row_convert(ext_dtype to, void *out, ext_dtype from, const void *in, int64_t count) {
  if (count == 1) {
    convert_one(to, out, from, in);
  } else {
    row_convert_rows((row_matrix){out, to, 0, false}, (row_matrix){(void *)in, from, 0, false}, 1,
                     count);
  }
}

void row_broadcast(ext_dtype to, void *out, ext_dtype from, const void *element, int64_t count) {
  _Alignas(8) char value[sizeof(ext_complex128)] = {0};
  row_convert(to, value, from, element, 1);
  if (to == EXT_FLOAT32) {
    for (int64_t i = 0; i < count; i++) memcpy((char *)out + 4 * i, value, 4);
  } else {
    for (int64_t i = 0; i < count; i++) memcpy((char *)out + 8 * i, value, 8);
  }
}

void row_fill_uniform(ext_dtype to, void *out, uint64_t seed, int stream, int64_t first,
                      int64_t step, int count) {
  enum { BLOCKS = 32 }; /* of ext_philox, in a loop that the compiler can vectorise */
  float drawn[4 * BLOCKS];
  for (int64_t done = 0, some; done < count; done += some) {
    const uint64_t index = (uint64_t)(first + done * step), skipped = step == 1 ? index % 4 : 0;
    some = ext_min(count - done, 4 * (int64_t)BLOCKS - (int64_t)skipped);
    if (step == 1) {
      for (uint64_t block = 0; block < BLOCKS; block++) {
        ext_random_bits bits = ext_philox(seed, index / 4 + block, (uint64_t)stream);
        for (int i = 0; i < 4; i++) drawn[4 * block + i] = ext_uniform_of(bits.words[i]);
      }
    } else {
      for (int64_t i = 0; i < some; i++)
        drawn[i] = ext_uniform(seed, index + (uint64_t)(i * step), (uint64_t)stream);
    }
    row_convert(to, (char *)out + done * dtype_table[to].size, EXT_FLOAT32, drawn + skipped, some);
  }
}

#define ADD_ROWS(type)                                                          \
  for (int64_t r = 0; r < rows; r++) {                                          \
    _Pragma("omp simd") for (int64_t i = 0; i < count; i++)((type *)sums)[i] += \
        ((const type *)terms)[r * pitch + i];                                   \
  }

void row_add(ext_dtype dtype, void *sums, const void *terms, int rows, int pitch, int count) {
  if (dtype == EXT_FLOAT32) {
    ADD_ROWS(float)
  } else {
    ADD_ROWS(double)
  }
}
