// The steps of emb_layernorm_grad.h on the GPU, each in a file of its own. All but the first kernel
// start early, so tokens are measured during the sort, and rows are cleared during the sums.
#pragma once

#include "device.cuh"
#include "emb_layernorm_grad.h"

namespace embedding {

// With d = v - taken, the gradient of v is (g + d * slope + offset) * factor.
template <class Real>
struct record {
  Real taken;
  normaliser<Real> normalised;
  Real slope, offset;
};

// Makes the keys and sorts them, with so many bytes of `extra`. It may swap in the spare keys.
size_t sorting_bytes(const gradient_job &job);
ext_status sort_lists(gradient_job &job);

ext_status measure_tokens(ext_call *call, const gradient_job &job);

int64_t chunk_length_for(const gradient_job &job, const gpu_traits &gpu);
ext_status sum_lists(const gradient_job &job);

}  // namespace embedding
