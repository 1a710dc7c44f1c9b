// Finds each token's rows and adds them up, for the op and for its gradient.
//
// A Task has the members `forward` and `lookups`, and is called to finish a token. Its
// `row_of(token)` is a row that it writes, or else reads if it has `reads_row`.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "shifted_row.cuh"

namespace embedding {

constexpr int max_block_tokens = 1024;
constexpr int buckets = 32;  // of ids, by remainder; more would be lost in the drift between blocks

// Tokens are taken down the batch, in bands of so many positions. So a block's have few positions,
// whose rows stay in the L1 cache, and yet neighbouring results are written together.
constexpr int band_positions = 8;

struct token_plan {
  int lanes, groups, block_tokens;
  int lead;  // the largest table, whose row comes first
  bool sorts;

  int64_t first_token;
  int64_t band_tokens;
  double inverse_width;
  ext_fault_sink sink;
};

// A token has one slot for its number, inverted if it has a bad id, and then one for each table.
union slot {
  int64_t number;
  int32_t short_id;
  const void *row;
};

// The lead table changes places with the first.
__device__ inline int table_in(const token_plan &plan, int place) {
  return place == 0 ? plan.lead : place == plan.lead ? 0 : place;
}

// Starts to copy a token's ids into its slots, so that all of a block's are on their way at once.
template <class Task>
__device__ void request_ids(const token_plan &plan, const Task &task, uint64_t count, slot *slots) {
  const uint64_t bands = count / plan.band_tokens, rest = count - bands * plan.band_tokens;
  const uint64_t start = bands * band_positions;
  const uint32_t band = ext_min(band_positions, task.forward.positions - start);
  const int64_t batch = rest / band, position = start + rest - batch * band;
  slots[0].number = batch * task.forward.positions + position;
#pragma unroll 1
  for (int k = 0; k < task.forward.table_count; k++) {
    const lookup &from = task.lookups[table_in(plan, k)];
    const int64_t at = batch * from.batch_stride + position * from.position_stride;
    if (from.ids_dtype == EXT_INT64) {
      __pipeline_memcpy_async(&slots[1 + k], static_cast<const int64_t *>(from.ids) + at,
                              sizeof(int64_t));
    } else {
      __pipeline_memcpy_async(&slots[1 + k], static_cast<const int32_t *>(from.ids) + at,
                              sizeof(int32_t));
    }
  }
}

static __device__ __noinline__ void report(const ext_fault_sink &sink, const lookup *lookups, int k,
                                           int64_t token, int64_t positions) {
  ext::report(sink, bad_id(&lookups[k], k, token / positions, token % positions));
}

// Turns the ids into rows, and gives the token's bucket. A bad id gets a row that is safe to read.
template <class T, class Task>
__device__ int find_rows(const token_plan &plan, const Task &task, slot *slots) {
  const int64_t token = slots[0].number;
  int64_t id = 0;
#pragma unroll 1
  for (int k = task.forward.table_count - 1; k >= 0; k--) {
    const lookup &from = task.lookups[table_in(plan, k)];
    id = from.ids_dtype == EXT_INT64 ? slots[1 + k].number : slots[1 + k].short_id;
    slots[1 + k].row =
        static_cast<const T *>(from.table) + static_cast<uint64_t>(id) * from.row_stride;
    if (is_row(&from, id)) continue;
    report(plan.sink, task.lookups, table_in(plan, k), token, task.forward.positions);
    slots[0].number = ~token;
    slots[1 + k].row = task.template row_of<T>(0);
  }
  return static_cast<uint64_t>(id) % buckets;
}

// The sum of the values of the lanes below this one.
__device__ inline int sum_below(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    int before = __shfl_up_sync(~0U, sum, distance);
    if (threadIdx.x % 32 >= distance) sum += before;
  }
  return sum - value;
}

// If the plan sorts, each block takes its tokens by the bucket of their id in the largest table.
// The blocks then sweep that table together, and a row that is picked again is still in the L2
// cache.
template <class Row, class Task>
__global__ void __launch_bounds__(Row::resident_threads, 1)
    for_each_token(const __grid_constant__ token_plan plan, const __grid_constant__ Task task) {
  using T = typename Row::element;
  extern __shared__ __align__(16) char shared[];
  __shared__ uint16_t order[max_block_tokens], ranks[max_block_tokens];
  __shared__ int sizes[buckets];
  const embedding_job &job = task.forward;
  slot *slots = reinterpret_cast<slot *>(shared + Row::shared_bytes(job.hidden));
  const int64_t first = plan.first_token + int64_t{blockIdx.x} * plan.block_tokens;
  const int count = ext_min(plan.block_tokens, job.tokens - first), width = 1 + job.table_count;

#pragma unroll 1
  for (int t = threadIdx.x; t < count; t += blockDim.x)
    request_ids(plan, task, first + t, slots + t * width);
  __pipeline_commit();
  const uint32_t lanes = plan.lanes;
  token_group group{lanes, threadIdx.x / lanes, threadIdx.x % lanes};
  Row row(group, job, shared);
  if (plan.sorts) {
    if (threadIdx.x < buckets) sizes[threadIdx.x] = 0;
    __syncthreads();
  }
  __pipeline_wait_prior(0);
#pragma unroll 1
  for (int t = threadIdx.x; t < count; t += blockDim.x) {
    int bucket = find_rows<T>(plan, task, slots + t * width);
    if (plan.sorts) ranks[t] = atomicAdd(&sizes[bucket], 1) * buckets + bucket;
    order[t] = t * width;
  }
  __syncthreads();
  if (plan.sorts) {
    const int start = sum_below(sizes[threadIdx.x % buckets]);
#pragma unroll 1
    for (int t = threadIdx.x; t - threadIdx.x < count; t += blockDim.x) {
      int rank = t < count ? ranks[t] : 0,
          place = __shfl_sync(~0U, start, rank % buckets) + rank / buckets;
      if (t < count) order[place] = t * width;
    }
    __syncthreads();
  }

  // Spare groups in a warp repeat the last token, as a sum across lanes needs the whole warp.
  auto slots_of = [&](int t) { return slots + order[min(t, count - 1)]; };
  const int end = count + (plan.lanes < 32 ? threadIdx.x % 32 >> (__ffs(plan.lanes) - 1) : 0);
  const slot *own = slots_of(group.index);
  auto lead = row.fetch(own[1].row);
#pragma unroll 1
  for (int t = group.index; t < end;) {
    const int64_t number = own->number, token = number < 0 ? ~number : number;
    row.add_up(lead, &own[1].row, job.table_count);
    typename Row::fetched given;
    if (Task::reads_row) given = row.fetch(task.template row_of<T>(token));
    t += plan.groups;
    own = slots_of(t);
    if (t < end) lead = row.fetch(own[1].row);
    task(row, given, plan.inverse_width, token, number >= 0);
  }
  if (!Task::reads_row) return;
  wait_for_previous_kernel();  // the gradient's sort, which its next step needs too
  let_next_kernel_start();
}

}  // namespace embedding
