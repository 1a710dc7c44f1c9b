// In a file of its own, since CUB is slow to compile.
#include <cub/device/device_radix_sort.cuh>

#include "emb_layernorm_grad.h"

ext_status gradient_job_sort_gpu(gradient_job *job, size_t *bytes) {
  cub::DoubleBuffer<uint64_t> keys(job->keys, job->spare_keys);
  cudaError_t error = cub::DeviceRadixSort::SortKeys(
      job->extra, *bytes, keys, job->sorted_lists * job->forward.tokens, job->token_bits,
      job->token_bits + job->row_bits, static_cast<cudaStream_t>(job->forward.stream));
  if (error != cudaSuccess)
    return ext_fail(EXT_RUNTIME_ERROR, "sorting the ids failed: %s", cudaGetErrorString(error));
  job->keys = keys.Current();
  job->spare_keys = keys.Alternate();
  return EXT_OK;
}
