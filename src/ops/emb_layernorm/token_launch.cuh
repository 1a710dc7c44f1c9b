// Chooses how for_each_token shares out a row and the tokens.
#pragma once

#include "token_gpu.cuh"

namespace embedding {

constexpr int narrow_block_threads = 256;  // several such blocks hide each other's lookups
constexpr int thread_slots = 8;            // which leaves most of shared memory to the L1 cache
constexpr int static_shared_bytes = 8192;  // at most, in for_each_token
constexpr int token_cost = 10;        // a thread's work on a token beside its columns, in columns
constexpr int latency_threads = 384;  // what waiting adds to a round, counted in threads
constexpr int64_t cached_bytes = 16 << 20;  // a smaller table stays in the L2 cache in any order
constexpr int min_shifted_columns = 1024;   // fewer would leave too many of a warp's lanes idle

// Of a row. Narrower ones gain more from being written together, and wider from sharing positions.
constexpr int min_sorted_bytes = 512, max_sorted_bytes = 8192;

template <class... Rows>
struct choices {};

// Steps of at most a half, so that few lanes idle. Short runs suit only narrow rows.
template <class T, int N = 16 / sizeof(T)>
using packed_rows = std::conditional_t<
    ext::is_half<T>,
    choices<held_row<T, N, 1>, held_row<T, N, 2>, held_row<T, N, 3>, held_row<T, N, 4>>,
    choices<held_row<T, N, 1>, held_row<T, N, 3>, held_row<T, N, 4>, held_row<T, N, 6>,
            held_row<T, N, 8>>>;

// Halves that are aligned in pairs take half as many loads.
template <class T>
using paired_rows = choices<held_row<T, 2, 4>, held_row<T, 2, 8, 8>, held_row<T, 2, 8, 32>,
                            held_row<T, 2, 12, 32>, held_row<T, 2, 16, 32>>;

template <class T>
using shifted_rows = choices<shifted_row<T, 3>, shifted_row<T, 4>>;

template <class T>
using unpacked_rows = std::conditional_t<
    sizeof(T) == 8, choices<held_row<T, 1, 4>, held_row<T, 1, 12, 8>, held_row<T, 1, 16, 32>>,
    choices<held_row<T, 1, 4>, held_row<T, 1, 8, 16>, held_row<T, 1, 12, 8>, held_row<T, 1, 12, 32>,
            held_row<T, 1, 16, 32>, held_row<T, 1, 20, 32>, held_row<T, 1, 28, 32>>>;

template <class Task>
struct token_launch {
  void (*kernel)(token_plan, Task);
  int lanes, resident_threads;
  int64_t row_shared_bytes;

  int groups() const {
    return lanes <= 32 ? narrow_block_threads / lanes
                       : std::min(resident_threads / lanes, max_wide_groups);
  }
  int resident_blocks() const { return lanes <= 32 ? resident_threads / narrow_block_threads : 1; }
};

template <class Row, class Task>
token_launch<Task> launch_of(int lanes, int64_t hidden) {
  return {for_each_token<Row, Task>, lanes, Row::resident_threads, Row::shared_bytes(hidden)};
}

// The row whose rounds of tokens take the fewest instructions.
template <class T, class Task, class... Rows>
token_launch<Task> choose(const embedding_job &job, int multiprocessors, int room,
                          choices<Rows...>) {
  const int64_t share = ext_ceil_div(job.tokens, multiprocessors);
  auto best = launch_of<streamed_row<T>, Task>(streamed_row<T>::resident_threads / 2, job.hidden);
  int64_t least = INT64_MAX;
  auto consider = [&](auto *type) {
    using Row = std::remove_pointer_t<decltype(type)>;
    int64_t needed = std::max<int64_t>(
        {Row::lanes_for(job), Row::span, ext_ceil_div(1 + job.table_count, thread_slots)});
    if (needed > Row::resident_threads || job.hidden < Row::fewest_columns) return;
    int lanes = needed > 32 ? ext_ceil_div(needed, 32) * 32 : power_of_two_for(needed, 32);
    auto launch = launch_of<Row, Task>(lanes, job.hidden);
    if (launch.row_shared_bytes + launch.groups() * (1 + job.table_count) * int{sizeof(slot)} >
        room)
      return;
    int64_t at_once = launch.groups() * launch.resident_blocks();
    int64_t threads = latency_threads + (share >= at_once ? Row::resident_threads : share * lanes);
    int64_t cost =
        ext_ceil_div(share, at_once) * threads * (Row::columns + (lanes > 32 ? 2 : 1) * token_cost);
    // Loads that scatter over rows, and registers that spill, are slower than their count says.
    bool scatters = Row::span == 8 || (lanes < 4 && Row::columns > Row::width);
    if (scatters || Row::registers > 120) cost += cost / 2;
    if (cost < least) least = cost, best = launch;
  };
  (consider(static_cast<Rows *>(nullptr)), ...);
  return best;
}

template <class T, class Task>
ext_status launch_tokens(ext_call *call, const Task &task, bool is_early = false) {
  const embedding_job &job = task.forward;
  gpu_traits gpu;
  EXT_TRY(find_gpu_traits(gpu));
  const int multiprocessors = gpu.processors, room = gpu.most_block_shared - static_shared_bytes;
  const std::initializer_list<const void *> others{task.template row_of<T>(0), job.scale, job.bias};
  const token_launch<Task> launch = [&] {
    if (is_packed<T>(job, task.lookups, others))
      return choose<T, Task>(job, multiprocessors, room, packed_rows<T>{});
    if constexpr (ext::is_half<T>) {
      if (is_packed<T, 2>(job, task.lookups, others))
        return choose<T, Task>(job, multiprocessors, room, paired_rows<T>{});
      if (job.hidden >= min_shifted_columns)
        return choose<T, Task>(job, multiprocessors, room, shifted_rows<T>{});
    }
    return choose<T, Task>(job, multiprocessors, room, unpacked_rows<T>{});
  }();

  // Blocks get even shares of the tokens, in as few waves as their slots allow.
  token_plan plan{launch.lanes, launch.groups()};
  const int width = 1 + job.table_count;
  const int slots = ext_min(plan.groups * plan.lanes * thread_slots,
                            (room - launch.row_shared_bytes) / sizeof(slot));
  const int most = std::min(slots / width, max_block_tokens);
  const int64_t wave = multiprocessors * launch.resident_blocks();
  plan.block_tokens = ext_ceil_div(job.tokens, ext_ceil_div(job.tokens, wave * most) * wave);
  plan.groups = std::min(plan.groups, std::max(plan.block_tokens, 32 / plan.lanes));
  const int threads = ext_ceil_div(plan.groups * plan.lanes, 32) * 32;
  plan.groups = threads / plan.lanes;

  for (int k = 1; k < job.table_count; k++) {
    if (task.lookups[k].rows > task.lookups[plan.lead].rows) plan.lead = k;
  }
  const int64_t rows = task.lookups[plan.lead].rows, row_bytes = job.hidden * sizeof(T);
  plan.sorts = plan.block_tokens > 2 * plan.groups && rows > cached_bytes / row_bytes &&
               rows / 2 < job.tokens && row_bytes >= min_sorted_bytes &&
               row_bytes <= max_sorted_bytes;
  plan.band_tokens = band_positions * (job.tokens / job.positions);
  plan.inverse_width = 1.0 / job.hidden;
  EXT_TRY(ext_fault_sink_open(call, describe_bad_id, &plan.sink));

  const int64_t shared_bytes = launch.row_shared_bytes + plan.block_tokens * width * sizeof(slot);
  if (shared_bytes + static_shared_bytes > gpu.block_shared) {
    cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room);
  }
  // Each sorted wave is a launch, or its blocks would drift apart.
  const int64_t step = plan.sorts ? wave * plan.block_tokens : job.tokens;
  for (; plan.first_token < job.tokens; plan.first_token += step) {
    const unsigned blocks =
        ext_ceil_div(ext_min(step, job.tokens - plan.first_token), plan.block_tokens);
    EXT_TRY(launch_kernel(is_early && plan.first_token == 0, launch.kernel,
                          {blocks, dim3(threads), size_t(shared_bytes), job.stream}, plan, task));
  }
  return EXT_OK;
}

}  // namespace embedding
