// The GPU kernel of nms.c. It is written to be short, and takes time quadratic in the boxes.
#include <ext_tensor/cuda.cuh>

#include "nms.h"

// A rank sort: a box's position is the number of boxes that go before it.
__global__ void sort(const float *scores, int64_t total, int64_t *order) {
  int64_t own = blockIdx.x * int64_t{blockDim.x} + threadIdx.x, rank = 0;
  if (own >= total) return;
  for (int64_t i = 0; i < total; i++)
    rank += goes_before(candidate_at(scores, i), candidate_at(scores, own));
  order[rank] = own;
}

// Runs as one block. It takes the boxes in order, and its threads compare each with the kept ones,
// which collect at the front of `order`.
__global__ void suppress(const float *boxes, int64_t total, float threshold, int64_t *order,
                         int64_t *count) {
  int64_t kept = 0;
  for (int64_t i = 0; i < total; i++) {
    int64_t box = order[i];
    bool covered = false;
    for (int64_t k = threadIdx.x; k < kept; k += blockDim.x)
      covered |= overlaps(&boxes[4 * order[k]], &boxes[4 * box], threshold);
    if (__syncthreads_or(covered)) continue;
    if (threadIdx.x == 0) order[kept] = box;
    kept++;
    __syncthreads();
  }
  if (threadIdx.x == 0) *count = kept;
}

// No CUDA call is checked here, as the runtime looks for a CUDA error when a kernel returns.
extern "C" ext_status nms_gpu(ext_call *call) {
  int64_t total = ext_dim(call, "N"), count = 0;
  if (total == 0) return EXT_OK;
  auto *order = static_cast<int64_t *>(ext_scratch(call, (total + 1) * sizeof(int64_t)));
  if (!order) return ext_last_status();
  ext_tensor *output = ext_output(call, "kept");
  cudaStream_t stream = ext::stream_of(output);
  sort<<<ext_ceil_div(total, 256), 256, 0, stream>>>(ext::data<float>(ext_input(call, "scores")),
                                                     total, order);
  suppress<<<1, 256, 0, stream>>>(ext::data<float>(ext_input(call, "boxes")), total,
                                  ext_attr_float(call, "iou_threshold"), order, order + total);

  // Only the CPU can give the output its size, so this op has to wait.
  cudaMemcpyAsync(&count, order + total, sizeof count, cudaMemcpyDeviceToHost, stream);
  cudaStreamSynchronize(stream);
  EXT_TRY(ext_tensor_reshape(output, 1, &count));
  int64_t *kept = ext::mutable_data<int64_t>(output);
  if (!kept) return ext_last_status();
  cudaMemcpyAsync(kept, order, count * sizeof *kept, cudaMemcpyDeviceToDevice, stream);
  return EXT_OK;
}
