// The steps of emb_layernorm_grad.h in turn, and the last of them, which also clears the rows that
// no id picks.
#include "steps.cuh"

namespace embedding {
namespace {

constexpr int block_threads = 128;
constexpr int join_packs = 8;       // a cache line; a warp's other lanes share out the partial sums
constexpr int join_batch = 8;       // partial sums that a lane fetches before it waits for any
constexpr int clear_bytes = 16384;  // for each warp, over which the search for its rows is spread

static_assert(sizeof(gradient_job) + 64 <= 4096, "with its other arguments, it must fit a launch");

// A warp for each join and each of its `tiles` of columns. Every column has `lanes` neighbouring
// lanes, which take the partial sums in turn. Batches add up in double, as they may be many.
template <class Real>
__device__ void join_tile(const gradient_job &job, int64_t warp, int64_t tiles, int lanes) {
  using pack = ext::pack<Real>;
  constexpr int N = sizeof(pack) / sizeof(Real);
  int64_t number = warp / tiles;
  const join j = join_at(&job, number);
  if (j.to || warp == 0) wait_for_previous_kernel();
  if (!j.to) return;
  int lane = threadIdx.x & (lanes - 1);
  int64_t column = ((warp - number * tiles) * 32 + threadIdx.x % 32) / lanes * N;

  double sums[N] = {};
  if (column < job.forward.hidden) {
    const Real *partials = static_cast<const Real *>(job.partials) + column;
    for (int64_t next = lane; next <= j.more;) {
      pack batch[join_batch] = {};
#pragma unroll
      for (int b = 0; b < join_batch; b++, next += lanes) {
        int64_t at = next == 0 ? j.first : j.second + 2 * (next - 1) * job.stride;
        if (next <= j.more) batch[b] = pack::load(partials + at);
      }
#pragma unroll
      for (int i = 0; i < N; i++) {
        Real sum = batch[0].get(i);
#pragma unroll
        for (int b = 1; b < join_batch; b++) sum += batch[b].get(i);
        sums[i] += sum;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < N; i++) {
    double sum = ext::lane_sum(sums[i], lanes);
    if (lane == 0 && column + i < job.forward.hidden) store_joined(&j, column + i, sum);
  }
}

// By a warp, in packs between the ends. Rows are whole halves at least.
__device__ void clear_range(char *begin, char *end) {
  using pack = ext::pack<uint16_t>;
  const int lane = threadIdx.x % 32;
  char *first = begin + ext_min(-reinterpret_cast<uintptr_t>(begin) % sizeof(pack), end - begin);
  char *last = first + (end - first) / sizeof(pack) * sizeof(pack);
  if (begin + 2 * lane < first) reinterpret_cast<uint16_t *>(begin)[lane] = 0;
  if (last + 2 * lane < end) reinterpret_cast<uint16_t *>(last)[lane] = 0;
  for (char *to = first + lane * sizeof(pack); to < last; to += 32 * sizeof(pack))
    pack{}.store_streaming(reinterpret_cast<uint16_t *>(to));
}

struct finish_plan {
  int64_t tiles, row_bytes;
  int lanes, warp_rows;
  int64_t clearing_warps;
};

// Each lane searches the keys for one of the warp's rows.
__device__ void clear_unpicked(const gradient_job &job, const finish_plan &plan, int64_t warp) {
  for (int list = 0; list < job.sorted_lists; list++) {
    const int table = table_of(&job, list), lane = threadIdx.x % 32;
    const int64_t rows = job.lookups[table].rows, first = warp * plan.warp_rows, row = first + lane;
    if (first >= rows) {
      warp -= ext_ceil_div(rows, plan.warp_rows);
      continue;
    }
    const uint64_t *keys = job.keys + list * job.forward.tokens;
    bool unpicked = lane < plan.warp_rows && row < rows;
    if (unpicked) {
      int64_t place = first_key_from(&job, keys, row);
      unpicked = place == job.forward.tokens || row_of(&job, keys[place]) != row;
    }
    char *gradient = static_cast<char *>(job.table_grads[table]) + first * plan.row_bytes;
    for (uint64_t left = __ballot_sync(~0U, unpicked); left != 0;) {
      uint64_t carried = left + (left & -left);  // past the lowest stretch of ones
      clear_range(gradient + (__ffsll(left) - 1) * plan.row_bytes,
                  gradient + (__ffsll(carried) - 1) * plan.row_bytes);
      left &= carried;
    }
    return;
  }
}

template <class Real>
__global__ void __launch_bounds__(block_threads)
    join_and_clear(const __grid_constant__ finish_plan plan,
                   const __grid_constant__ gradient_job job) {
  int64_t warp = (int64_t{blockIdx.x} * block_threads + threadIdx.x) / 32;
  if (warp < plan.clearing_warps) {
    clear_unpicked(job, plan, warp);
  } else if (warp - plan.clearing_warps < join_count(&job) * plan.tiles) {
    join_tile<Real>(job, warp - plan.clearing_warps, plan.tiles, plan.lanes);
  }
}

template <class Real>
ext_status finish(const gradient_job &job) {
  const embedding_job &forward = job.forward;
  int64_t packs = ext_ceil_div(forward.hidden * sizeof(Real), sizeof(ext::pack<Real>));
  int tile_packs = power_of_two_for(packs, join_packs);
  finish_plan plan{ext_ceil_div(packs, tile_packs),
                   forward.hidden * static_cast<int64_t>(ext_dtype_size(forward.dtype)),
                   32 / tile_packs};
  plan.warp_rows = std::clamp<int64_t>(clear_bytes / plan.row_bytes, 1, 32);
  for (int list = 0; list < job.sorted_lists; list++)
    plan.clearing_warps += ext_ceil_div(job.lookups[table_of(&job, list)].rows, plan.warp_rows);
  const int64_t warps = plan.clearing_warps + join_count(&job) * plan.tiles;
  const dim3 blocks(ext_ceil_div(warps * 32, block_threads));
  return launch_kernel(true, join_and_clear<Real>, {blocks, block_threads, 0, forward.stream}, plan,
                       job);
}

template <class Real>
ext_status run_steps(ext_call *call, gradient_job &job) {
  gpu_traits gpu;
  EXT_TRY(find_gpu_traits(gpu));
  EXT_TRY(gradient_job_allocate(call, &job, chunk_length_for(job, gpu), sizeof(record<Real>),
                                sorting_bytes(job)));
  if (job.sorted_lists > 0) EXT_TRY(sort_lists(job));
  if (needs_records(&job)) EXT_TRY(measure_tokens(call, job));
  EXT_TRY(sum_lists(job));
  return finish<Real>(job);
}

void clear_all(const gradient_job &job) {
  const embedding_job &forward = job.forward;
  auto clear = [&](void *gradient, int64_t rows, ext_dtype dtype) {
    if (!gradient || rows == 0) return;
    cudaMemsetAsync(gradient, 0, rows * forward.hidden * ext_dtype_size(dtype),
                    static_cast<cudaStream_t>(forward.stream));
  };
  for (int k = 0; k < forward.table_count; k++)
    clear(job.table_grads[k], job.lookups[k].rows, forward.dtype);
  clear(job.scale_grad, 1, forward.scale_dtype);
  clear(job.bias_grad, 1, forward.bias_dtype);
}

}  // namespace
}  // namespace embedding

ext_status emb_layernorm_grad_gpu(ext_call *call, gradient_job *job) {
  using namespace embedding;
  if (job->forward.tokens == 0) {
    clear_all(*job);
    return EXT_OK;
  }
  return job->forward.dtype == EXT_FLOAT64 ? run_steps<double>(call, *job)
                                           : run_steps<float>(call, *job);
}
