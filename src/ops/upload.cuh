// Copies a small array from the CPU to a GPU by passing it to a kernel as params.
//
// cudaMemcpyAsync would not do in a CUDA graph. Each replay would read the CPU's array again, long
// after it was freed, whereas a graph keeps its own copy of a kernel's params.
#pragma once

#include "launch.cuh"

template <int Bytes>
struct param_buffer {
  uint64_t words[Bytes / 8];
};

template <int Bytes>
__global__ void copy_from_params(const __grid_constant__ param_buffer<Bytes> buffer, uint64_t *to,
                                 int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = buffer.words[i];
}

// Copies `count` elements from the CPU to the call's scratch memory, and points `on_gpu` at them.
template <class T>
ext_status upload_to_scratch(ext_call *call, const T *from, int64_t count, void *stream,
                             const T *&on_gpu) {
  static_assert(sizeof(T) % 8 == 0);
  const int64_t words = count * sizeof(T) / 8;
  auto *to = static_cast<uint64_t *>(ext_scratch(call, count * sizeof(T)));
  if (!to) return ext_last_status();
  on_gpu = reinterpret_cast<const T *>(to);
  auto send = [&](auto buffer) {
    constexpr int64_t capacity = sizeof buffer / 8;
    // Blocks are small, as reads of different params by one warp are served one after another.
    constexpr int64_t threads = 32;
    for (int64_t done = 0; done < words; done += capacity) {
      const int word_count = ext_min(words - done, capacity);
      memcpy(buffer.words, reinterpret_cast<const char *>(from) + done * 8, word_count * 8);
      EXT_TRY(launch_kernel(/*is_early=*/false, copy_from_params<sizeof buffer>,
                            {unsigned(ext_ceil_div(word_count, threads)), threads, 0, stream},
                            buffer, to + done, word_count));
    }
    return EXT_OK;
  };
  // A launch takes longer the larger its params are, so small arrays get a small buffer. The large
  // one is close to CUDA's limit of 32 KB.
  constexpr int small_bytes = 1024, large_bytes = 32000;
  return words * 8 <= small_bytes ? send(param_buffer<small_bytes>{})
                                  : send(param_buffer<large_bytes>{});
}
