// A stable radix sort of each list's keys by row. The lists are short, so it is built for latency:
// each block has one part of a list, and no block waits for another.
#include "steps.cuh"

namespace embedding {
namespace {

constexpr int digit_bits = 8, digits = 1 << digit_bits;
constexpr int block_threads = digits, warps = block_threads / 32;
constexpr int thread_keys = 4, round_keys = block_threads * thread_keys;
constexpr int max_parts = 128;   // of a list, since each block reads the counts of them all
constexpr int count_batch = 32;  // counts that a thread fetches before it waits for any

struct pass {
  uint64_t *from, *to;
  uint32_t *counts;  // [lists, parts, digits]
  int64_t tokens, part_length;
  int shift;

  __device__ int64_t begin() const { return blockIdx.x * part_length; }
  __device__ int64_t end() const { return ext_min(begin() + part_length, tokens); }
  __device__ int digit_of(uint64_t key) const { return (key >> shift) % digits; }
  __device__ uint32_t &count_of(int part) const {
    return counts[(blockIdx.y * gridDim.x + part) * digits + threadIdx.x];
  }
};

template <class Key>
__device__ void count_digits(const pass &p, Key key_at) {
  __shared__ uint32_t counts[digits];
  counts[threadIdx.x] = 0;
  __syncthreads();
  for (int64_t first = p.begin() + threadIdx.x, end = p.end(); first < end; first += round_keys) {
    uint64_t keys[thread_keys];
#pragma unroll
    for (int j = 0; j < thread_keys; j++)
      keys[j] = key_at(ext_min(first + j * block_threads, end - 1));
#pragma unroll
    for (int j = 0; j < thread_keys; j++) {
      if (first + j * block_threads < end) atomicAdd(&counts[p.digit_of(keys[j])], 1);
    }
  }
  __syncthreads();
  p.count_of(blockIdx.x) = counts[threadIdx.x];
}

__global__ void __launch_bounds__(block_threads) count_keys(pass p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  count_digits(p, [&](int64_t i) { return p.from[blockIdx.y * p.tokens + i]; });
}

__global__ void __launch_bounds__(block_threads)
    make_and_count_keys(pass p, const __grid_constant__ gradient_job job) {
  let_next_kernel_start();
  const lookup &from = job.lookups[table_of(&job, blockIdx.y)];
  count_digits(p, [&](int64_t token) {
    int64_t batch = token / job.forward.positions;
    uint64_t key =
        key_of(&job, &from, id_at(&from, batch, token - batch * job.forward.positions), token);
    return p.from[blockIdx.y * p.tokens + token] = key;
  });
}

// Where this block's first key goes whose digit is the thread's index.
__device__ int64_t first_place(const pass &p) {
  int64_t earlier = 0, total = 0;
  for (int first = 0; first < gridDim.x; first += count_batch) {
    const uint32_t *from = &p.count_of(first);
    uint32_t counts[count_batch];
#pragma unroll
    for (int i = 0; i < count_batch; i++) counts[i] = first + i < gridDim.x ? from[i * digits] : 0;
#pragma unroll
    for (int i = 0; i < count_batch; i++) {
      if (first + i == blockIdx.x) earlier = total;
      total += counts[i];
    }
  }
  int64_t end = total;
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    int64_t before = __shfl_up_sync(~0U, end, distance);
    if (lane >= distance) end += before;
  }
  __shared__ int64_t of_warp[warps];
  if (lane == 31) of_warp[warp] = end;
  __syncthreads();
  for (int w = 0; w < warp; w++) end += of_warp[w];
  return end - total + earlier;
}

__device__ unsigned lanes_with(int digit) {
  unsigned same = ~0U;
#pragma unroll
  for (int bit = 1; bit < digits; bit *= 2) {
    unsigned set = __ballot_sync(~0U, digit & bit);
    same &= digit & bit ? set : ~set;
  }
  return same;
}

// In a round, each warp ranks a stretch of keys, and then learns where each of its digits goes.
__global__ void __launch_bounds__(block_threads, 4) scatter_keys(pass p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  __shared__ int64_t places[warps][digits];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int64_t list = blockIdx.y * p.tokens, end = p.end();
  int64_t next_place = 0;
  for (int64_t round = p.begin(); round < end; round += round_keys) {
    const int64_t first = round + warp * 32 * thread_keys + lane;
    uint64_t keys[thread_keys];  // those past the end rank last, and so displace none
#pragma unroll
    for (int j = 0; j < thread_keys; j++)
      keys[j] = first + j * 32 < end ? p.from[list + first + j * 32] : ~0ULL;
    if (round == p.begin()) next_place = first_place(p);

    for (int digit = lane; digit < digits; digit += 32) places[warp][digit] = 0;
    int ranks[thread_keys];
#pragma unroll
    for (int j = 0; j < thread_keys; j++) {
      int digit = p.digit_of(keys[j]);
      unsigned same = lanes_with(digit);
      __syncwarp();
      ranks[j] = places[warp][digit] + __popc(same & ((1U << lane) - 1));
      __syncwarp();
      if (same >> lane == 1) places[warp][digit] = ranks[j] + 1;
    }
    __syncthreads();
#pragma unroll
    for (int w = 0; w < warps; w++) {
      int64_t count = places[w][threadIdx.x];
      places[w][threadIdx.x] = next_place;
      next_place += count;
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < thread_keys; j++) {
      if (first + j * 32 < end) p.to[list + places[warp][p.digit_of(keys[j])] + ranks[j]] = keys[j];
    }
    __syncwarp();
  }
}

int64_t part_length_for(int64_t tokens) {
  return ext_ceil_div(tokens, max_parts * round_keys) * round_keys;
}

}  // namespace

size_t sorting_bytes(const gradient_job &job) {
  int64_t parts = ext_ceil_div(job.forward.tokens, part_length_for(job.forward.tokens));
  return job.sorted_lists * parts * digits * sizeof(uint32_t);
}

ext_status sort_lists(gradient_job &job) {
  const int64_t tokens = job.forward.tokens, length = part_length_for(tokens);
  const auto stream = static_cast<cudaStream_t>(job.forward.stream);
  const dim3 grid(ext_ceil_div(tokens, length), job.sorted_lists);
  const launch_shape shape{grid, block_threads, 0, stream};
  for (int done = 0; done < job.row_bits; done += digit_bits) {
    pass p{job.keys, job.spare_keys, static_cast<uint32_t *>(job.extra),
           tokens,   length,         job.token_bits + done};
    if (done == 0) {
      make_and_count_keys<<<grid, block_threads, 0, stream>>>(p, job);
      EXT_TRY(launch_status());
    } else {
      EXT_TRY(launch_kernel(true, count_keys, shape, p));
    }
    EXT_TRY(launch_kernel(true, scatter_keys, shape, p));
    std::swap(job.keys, job.spare_keys);
  }
  return EXT_OK;
}

}  // namespace embedding
