// What the built-in ops share in launching kernels.
#pragma once

#include <cuda_runtime.h>
#include <ext_tensor/numeric.h>

#include <ext_tensor/detail/early_launch.cuh>

inline ext_status status_of(cudaError_t error) {
  if (error == cudaSuccess) return EXT_OK;
  cudaGetLastError();  // or the next call would report it again
  return ext_fail(error == cudaErrorMemoryAllocation ? EXT_OUT_OF_MEMORY : EXT_RUNTIME_ERROR,
                  "CUDA failed in its kernel: %s", cudaGetErrorString(error));
}

// Follows each launch that another depends on, which would else run on scratch that is not written.
inline ext_status launch_status() { return status_of(cudaGetLastError()); }

// Of the current GPU. Shared memory is in bytes.
struct gpu_traits {
  int processors, processor_threads, processor_shared;
  int reserved_shared;  // by the driver, for each block
};

inline ext_status find_gpu_traits(gpu_traits &traits) {
  static thread_local gpu_traits known;
  static thread_local int known_device = -1;
  int device = -1;
  if (cudaGetDevice(&device) != cudaSuccess || device != known_device) {
    known_device = -1;
    cudaDeviceGetAttribute(&known.processors, cudaDevAttrMultiProcessorCount, device);
    cudaDeviceGetAttribute(&known.processor_shared, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                           device);
    cudaDeviceGetAttribute(&known.processor_threads, cudaDevAttrMaxThreadsPerMultiProcessor,
                           device);
    cudaDeviceGetAttribute(&known.reserved_shared, cudaDevAttrReservedSharedMemoryPerBlock, device);
    EXT_TRY(launch_status());
    known_device = device;
  }
  traits = known;
  return EXT_OK;
}

using ext::detail::let_next_kernel_start, ext::detail::wait_for_previous_kernel;

struct launch_shape {
  dim3 blocks, threads;
  size_t shared_bytes;
  void *stream;
};

// For `is_early`, see early_launch.cuh.
template <class... Arguments>
ext_status launch_kernel(bool is_early, void (*kernel)(Arguments...), launch_shape shape,
                         const Arguments &...arguments) {
  cudaLaunchConfig_t config{shape.blocks, shape.threads, shape.shared_bytes,
                            static_cast<cudaStream_t>(shape.stream)};
  cudaLaunchAttribute attribute;
  if (is_early)
    ext::detail::launch_early(reinterpret_cast<const void *>(kernel), config, attribute);
  cudaLaunchKernelEx(&config, kernel, arguments...);
  return launch_status();
}

template <int Bytes>
struct parcel {
  uint64_t words[Bytes / 8];
};

template <int Bytes>
__global__ void deliver(const __grid_constant__ parcel<Bytes> sent, uint64_t *to, int count) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = sent.words[i];
}

// Copies an array to scratch, in the parameters of kernels. A CUDA graph keeps those, where a copy
// from the host would read the array again at each replay.
template <class T>
ext_status upload(ext_call *call, const T *from, int64_t count, void *stream, const T *&on_gpu) {
  static_assert(sizeof(T) % 8 == 0);
  const int64_t words = count * sizeof(T) / 8;
  auto *to = static_cast<uint64_t *>(ext_scratch(call, count * sizeof(T)));
  if (!to) return ext_last_status();
  on_gpu = reinterpret_cast<const T *>(to);
  auto send = [&](auto sent) {
    constexpr int64_t room = sizeof sent / 8, threads = 32;  // each of whose reads takes a turn
    for (int64_t done = 0; done < words; done += room) {
      const int some = ext_min(words - done, room);
      memcpy(sent.words, reinterpret_cast<const char *>(from) + done * 8, some * 8);
      EXT_TRY(launch_kernel(false, deliver<sizeof sent>,
                            {unsigned(ext_ceil_div(some, threads)), threads, 0, stream}, sent,
                            to + done, some));
    }
    return EXT_OK;
  };
  constexpr int small = 1024, largest = 32000;  // bytes; a launch takes longer with more
  return words * 8 <= small ? send(parcel<small>{}) : send(parcel<largest>{});
}
