// The GPU kernels of shipped.c, and ops that are declared beside their kernels.
#include <atomic>
#include <ext_tensor/cuda.cuh>

#include "shipped.h"

namespace {

constexpr int threads = 128, blocks = 8;

__device__ int64_t first_item() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ int64_t item_step() { return gridDim.x * blockDim.x; }

template <class F>
ext_status with_half_or_float(ext_call *call, F f) {
  return ext::with_type<ext_float16, ext_bfloat16, float>(ext_type(call, "T"), f);
}

struct cache_layout {
  int64_t length, width, row_stride, column_stride;
};

template <class T>
__global__ void write_rows(const T *rows, const int64_t *positions, int64_t size, T *cache,
                           cache_layout layout, ext_fault_sink sink) {
  for (int64_t i = first_item(); i < size; i += item_step()) {
    int64_t token = i / layout.width, position = positions[token];
    if (position < 0 || position >= layout.length) {
      ext::report(sink, {{token, position, layout.length}});
    } else {
      cache[position * layout.row_stride + i % layout.width * layout.column_stride] = rows[i];
    }
  }
}

template <class T>
void launch_write_rows(ext_call *call, const ext_tensor *rows, ext_tensor *cache,
                       ext_fault_sink sink) {
  const int64_t *strides = ext_tensor_strides(cache);
  cache_layout layout{ext_dim(call, "S"), ext_dim(call, "H"), strides[0], strides[1]};
  write_rows<<<blocks, threads, 0, ext::stream_of(cache)>>>(
      ext::data<T>(rows), ext::data<int64_t>(ext_input(call, "positions")), ext_tensor_size(rows),
      ext::mutable_data<T>(cache), layout, sink);
}

template <class T>
__global__ void add_rms_norm(T *x, T *residual, const T *weight, int64_t size, int64_t width,
                             float eps) {
  for (int64_t row = blockIdx.x * width; row < size; row += gridDim.x * width) {
    float squares = 0;
    for (int64_t i = row + threadIdx.x; i < row + width; i += blockDim.x) {
      residual[i] = ext::narrow<T>(ext::widen(residual[i]) + ext::widen(x[i]));
      squares += ext::widen(residual[i]) * ext::widen(residual[i]);
    }
    float scale = 1 / sqrtf(ext::block_sum(squares) / width + eps);
    for (int64_t h = threadIdx.x; h < width; h += blockDim.x) {
      float gain = weight ? ext::widen(weight[h]) : 1;
      x[row + h] = ext::narrow<T>(ext::widen(residual[row + h]) * scale * gain);
    }
  }
}

template <class T>
__global__ void silu_and_mul(const T *x, T *y, int64_t size, int64_t width) {
  for (int64_t i = first_item(); i < size; i += item_step()) {
    int64_t at = i + i / width * width;
    float gate = ext::widen(x[at]);
    y[i] = ext::narrow<T>(gate / (1 + expf(-gate)) * ext::widen(x[at + width]));
  }
}

__global__ void subtract_scaled(float *param, const float *grad, int64_t size, float rate) {
  for (int64_t i = first_item(); i < size; i += item_step()) param[i] -= rate * grad[i];
}

// For one thread. The count goes after the room for the positions.
__global__ void find_positives(const float *x, int64_t length, int64_t *found) {
  int64_t count = 0;
  for (int64_t i = 0; i < length; i++) {
    if (x[i] > 0) found[count++] = i;
  }
  found[length] = count;
}

__global__ void gather(const float *x, const int64_t *found, int64_t count, int64_t *kept,
                       float *values) {
  for (int64_t i = first_item(); i < count; i += item_step()) {
    kept[i] = found[i];
    if (values) values[i] = x[found[i]];
  }
}

__global__ void add_one(const float *x, float *y, int64_t size) {
  for (int64_t i = first_item(); i < size; i += item_step()) y[i] = x[i] + 1;
}

ext_status add_two_through(ext_call *call, void *between) {
  if (!between) return ext_last_status();
  const ext_tensor *x = ext_input(call, "x");
  float *middle = static_cast<float *>(between),
        *y = ext::mutable_data<float>(ext_output(call, "y"));
  add_one<<<blocks, threads, 0, ext::stream_of(x)>>>(ext::data<float>(x), middle,
                                                     ext_tensor_size(x));
  add_one<<<blocks, threads, 0, ext::stream_of(x)>>>(middle, y, ext_tensor_size(x));
  return EXT_OK;
}

ext_status add_two_in_scratch_gpu(ext_call *call) {
  return add_two_through(call, ext_scratch(call, ext_dim(call, "N") * sizeof(float)));
}

std::atomic<int> workspaces_made, workspaces_freed;

void *make_workspace(ext_call *) {
  void *workspace = nullptr;
  if (cudaError_t error = cudaMalloc(&workspace, 8 * sizeof(float))) {
    ext_fail(EXT_RUNTIME_ERROR, "cudaMalloc: %s", cudaGetErrorString(error));
    return nullptr;
  }
  workspaces_made++;
  return workspace;
}

void free_workspace(void *workspace) { workspaces_freed += cudaFree(workspace) == cudaSuccess; }

ext_status add_two_in_state_gpu(ext_call *call) {
  return add_two_through(call, ext_state(call, make_workspace, free_workspace));
}

ext_status workspaces_cpu(ext_call *call) {
  int32_t *counts = ext::mutable_data<int32_t>(ext_output(call, "made_and_freed"));
  counts[0] = workspaces_made;
  counts[1] = workspaces_freed;
  return EXT_OK;
}

ext_status add_one_gpu(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x");
  add_one<<<blocks, unsigned(ext_attr_int(call, "threads")), 0, ext::stream_of(x)>>>(
      ext::data<float>(x), ext::mutable_data<float>(ext_output(call, "y")), ext_tensor_size(x));
  if (ext_attr_bool(call, "slip")) ext_dim(call, "misspelt");
  return EXT_OK;
}

}  // namespace

ext_status kv_write_gpu(ext_call *call) {
  ext_fault_sink sink;
  EXT_TRY(ext_fault_sink_open(call, describe_bad_position, &sink));
  return with_half_or_float(call, [&](auto zero) {
    using T = decltype(zero);
    launch_write_rows<T>(call, ext_input(call, "keys"), ext_output(call, "key_cache"), sink);
    launch_write_rows<T>(call, ext_input(call, "values"), ext_output(call, "value_cache"), sink);
    return EXT_OK;
  });
}

ext_status add_rms_norm_gpu(ext_call *call) {
  ext_tensor *x = ext_output(call, "x");
  return with_half_or_float(call, [&](auto zero) {
    using T = decltype(zero);
    add_rms_norm<<<blocks, threads, 0, ext::stream_of(x)>>>(
        ext::mutable_data<T>(x), ext::mutable_data<T>(ext_output(call, "residual")),
        ext::data<T>(ext_input(call, "weight")), ext_tensor_size(x), ext_dim(call, "H"),
        float(ext_attr_float(call, "eps")));
    return EXT_OK;
  });
}

ext_status silu_and_mul_gpu(ext_call *call) {
  ext_tensor *y = ext_output(call, "y");
  return with_half_or_float(call, [&](auto zero) {
    using T = decltype(zero);
    silu_and_mul<<<blocks, threads, 0, ext::stream_of(y)>>>(ext::data<T>(ext_input(call, "x")),
                                                            ext::mutable_data<T>(y),
                                                            ext_tensor_size(y), ext_dim(call, "D"));
    return EXT_OK;
  });
}

ext_status sgd_step_gpu(ext_call *call) {
  for (int64_t k = 0; k < ext_dim(call, "N"); k++) {
    ext_tensor *param = ext_outputs(call, "params")[k];
    subtract_scaled<<<blocks, threads, 0, ext::stream_of(param)>>>(
        ext::mutable_data<float>(param), ext::data<float>(ext_inputs(call, "grads")[k]),
        ext_tensor_size(param), float(ext_attr_float(call, "rate")));
  }
  return EXT_OK;
}

ext_status positives_gpu(ext_call *call) {
  const float *x = ext::data<float>(ext_input(call, "x"));
  ext_tensor *kept = ext_output(call, "kept"), *values = ext_output(call, "values");
  cudaStream_t stream = ext::stream_of(kept);
  int64_t length = ext_dim(call, "N"), count = 0;
  auto *found = static_cast<int64_t *>(ext_scratch(call, (length + 1) * sizeof(int64_t)));
  if (!found) return ext_last_status();
  find_positives<<<1, 1, 0, stream>>>(x, length, found);
  cudaMemcpyAsync(&count, found + length, sizeof count, cudaMemcpyDeviceToHost, stream);
  cudaStreamSynchronize(stream);

  EXT_TRY(ext_tensor_reshape(kept, 1, &count));
  if (values) EXT_TRY(ext_tensor_reshape(values, 1, &count));
  gather<<<blocks, threads, 0, stream>>>(x, found, count, ext::mutable_data<int64_t>(kept),
                                         ext::mutable_data<float>(values));
  return EXT_OK;
}

EXT_OP(add_one) = {
    .doc = "Launches blocks of any size that it is told, and does not check the launch.",
    .inputs = "x: float32[N]",
    .attrs = "threads: int = 128, slip: bool = false",
    .outputs = "y: float32[N]",
    .gpu = add_one_gpu,
};

EXT_OP(add_two_in_scratch) = {
    .inputs = "x: float32[N]",
    .outputs = "y: float32[N]",
    .gpu = add_two_in_scratch_gpu,
};

EXT_OP(add_two_in_state) = {
    .inputs = "x: float32[8]",
    .outputs = "y: float32[8]",
    .gpu = add_two_in_state_gpu,
};

EXT_OP(workspaces) = {.outputs = "made_and_freed: int32[2]", .cpu = workspaces_cpu};
