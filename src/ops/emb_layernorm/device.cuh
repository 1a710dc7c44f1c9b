// What the GPU files share.
#pragma once

#include <algorithm>
#include <ext_tensor/cuda.cuh>

#include "../launch.cuh"
#include "emb_layernorm.h"

namespace embedding {

inline int power_of_two_for(int64_t count, int most) {
  int power = 1;
  while (power < most && power < count) power *= 2;
  return power;
}

// Whether every row of the tables is whole aligned packs of N. So are `others`, of T or float32.
template <class T, int N = 16 / sizeof(T)>
bool is_packed(const embedding_job &job, const lookup *lookups,
               std::initializer_list<const void *> others) {
  bool packed = job.hidden % N == 0;
  for (const void *array : others) packed &= ext::pack<ext::computing<T>, N>::is_aligned(array);
  for (int k = 0; k < job.table_count; k++)
    packed &= ext::pack<T, N>::is_aligned(lookups[k].table) && lookups[k].row_stride % N == 0;
  return packed;
}

// What turns a value, less anything that take_means took off, into a normalised one.
template <class Real>
struct normaliser {
  Real factor, shift;

  // From the means of those values and of their squares.
  __device__ static normaliser of(Real mean, Real square, Real eps, bool valid) {
    Real variance = square - mean * mean;
    // Squares that overflow would give a factor of 0, and so a plausible result: the bias.
    Real factor = valid && !isinf(variance) ? rsqrt((variance < 0 ? 0 : variance) + eps) : NAN;
    return {factor, -mean * factor};
  }

  __device__ Real operator()(Real value) const { return fma(value, factor, shift); }
};

}  // namespace embedding
