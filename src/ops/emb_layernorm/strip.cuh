// How the gradient's kernels read and write rows.
#pragma once

#include <ext_tensor/cuda.cuh>

#include "emb_layernorm_grad.h"

// A thread's few neighbouring columns. Unless Packed, they may be misaligned, or pass the row's
// end.
template <class T, bool Packed>
struct strip {
  using element = T;
  using real = ext::computing<T>;
  static constexpr int N = Packed || sizeof(T) > 2 ? 16 / sizeof(T) : 4;
  int64_t first, hidden;

  __device__ bool has(int i) const { return Packed || first + i < hidden; }

  template <class U = T>
  __device__ ext::pack<U, N> load(const void *row) const {
    const U *from = static_cast<const U *>(row) + first;
    __builtin_assume(__isGlobal(from));
    if constexpr (Packed) {
      return ext::pack<U, N>::load(from);
    } else {
      U elements[N];
#pragma unroll
      for (int i = 0; i < N; i++) elements[i] = has(i) ? from[i] : U{};
      return ext::pack<U, N>::from_raw(elements);
    }
  }

  __device__ void store(T *row, const real (&values)[N]) const {
    auto packed = ext::pack<T, N>::from(values);
    if constexpr (Packed) {
      packed.store_streaming(row + first);
    } else {
#pragma unroll
      for (int i = 0; i < N; i++) {
        if (has(i)) row[first + i] = packed.raw(i);
      }
    }
  }

  // Rows of scratch memory are aligned and padded.
  __device__ void store_scratch(void *array, int64_t offset, const real (&values)[N]) const {
    ext::pack<real, N>::from(values).store(static_cast<real *>(array) + offset + first);
  }

  __device__ auto load_y_grad(const gradient_job &job, int64_t token) const {
    return load(static_cast<const T *>(job.y_grad) + token * hidden);
  }

  __device__ void load_scale(const embedding_job &job, real (&values)[N]) const {
    if (std::is_same_v<T, float> || job.scale_dtype == EXT_FLOAT32) {
      unpack(load<float>(job.scale), values);
    } else {
      unpack(load(job.scale), values);
    }
  }

  // Adds the first `count` of RECORDED_ROWS rows, which are all fetched before any is waited for.
  __device__ void add_rows(const void *const *rows, int count, real (&v)[N]) const {
    ext::pack<T, N> packs[RECORDED_ROWS];
#pragma unroll
    for (int k = 0; k < RECORDED_ROWS; k++) {
      if (k == 0 || k < count) packs[k] = load(rows[k]);
    }
#pragma unroll
    for (int k = 0; k < RECORDED_ROWS; k++) {
      if (k > 0 && k >= count) break;
#pragma unroll
      for (int i = 0; i < N; i++) v[i] += packs[k].get(i);
    }
  }

  // A token's sum of rows, less its mean.
  __device__ void deviate(const gradient_job &job, int64_t token, const void *const *rows,
                          real mean, real (&v)[N]) const {
    if (job.sums) {
      unpack(ext::pack<real, N>::load(static_cast<real *>(job.sums) + token * job.stride + first),
             v);
    } else {
#pragma unroll
      for (int i = 0; i < N; i++) v[i] = -0.0F;  // adding to which is no instruction
      add_rows(rows, job.forward.table_count, v);
    }
#pragma unroll
    for (int i = 0; i < N; i++) v[i] = has(i) ? v[i] - mean : 0;
  }

  template <class Pack>
  __device__ static void unpack(const Pack &packed, real (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) values[i] = packed.get(i);
  }
};
