// The pools of looked-up rows on a GPU. Such rows are too scattered to gain from the tiles of
// tile_loop.cuh, so they are loaded straight into registers.
//
// A block applies merge-path partitioning once more, and cuts its partition into an equal share for
// each group of threads. A group loads its rows a few at a time, whatever sequences they are in,
// and stores each sequence that lies wholly within its share.
//
//   merge path   a a | b b b b b b b b | c | d |      | is the end of a sequence
//   group        0 0 0 0 1 1 1 1 2 2 2 2 3 3 3 3
//   heads                b b b b b b b
//
// A group's *head* is its partial result for a sequence that began before its share. It leaves that
// in shared memory, and the group in which the sequence began adds the heads up.
#include "forward.cuh"

namespace {

// Sequences of up to this many rows never cross partitions; see block_partition.
constexpr int slack = 32;

// A block's shared memory: its partition's offsets, ids and weights. Rows and sequences count from
// the block's first.
template <class T>
struct staged_partition {
  static constexpr int items = max_direct_items + slack;
  int16_t starts[1 + items];  // the row at which each sequence starts; -1 if in an earlier block
  int16_t first_sequences[block_threads];  // each group's first sequence
  int64_t rows[items];                     // each row's offset in the table, in bytes
  ext::computing<T> weights[items];        // negated for min; NaN for a bad id
  alignas(16) char heads[block_threads * (sizeof(T) == 4 ? 1 : 2) * PACK_BYTES];
};

// One group's work. `Type` is POOL_SUM or POOL_MAX. A min is found as the max of the negated rows,
// which keeps the code small enough for the instruction cache.
template <class T, lane_layout Layout, pool_kind Type>
struct group_pool {
  using Real = ext::computing<T>;
  using fragment = typename group_lane<T, Layout>::fragment;
  static constexpr int N = group_lane<T, Layout>::N, in_flight = N == 1 ? 8 : 4;
  using accumulator = real_array<Real, N>;

  const block_partition &path;
  staged_partition<T> &shared;
  const planned_slot &slot = path.slot;
  group_lane<T, Layout> lane{slot.lanes, slot.groups, path.columns};
  int ending_sequences = path.ending_sequences;
  Real sign = Type == POOL_MAX && slot.type == POOL_MIN ? -1 : 1;
  T *y = y_row<T>(path.params, slot, path.first_sequence) + path.first_column + lane.column;

  // This lane's columns of a group's head.
  __device__ accumulator &head_of(int group) const {
    return reinterpret_cast<accumulator *>(
        shared.heads)[threadIdx.x + (group - int(lane.group)) * slot.lanes];
  }

  // The merge-path search: how many sequences end before an item of the partition.
  __device__ int sequences_before(int item) const {
    int count = 0;
    for (int jump = 1 << (31 - __clz(ending_sequences | 1)); jump > 0; jump /= 2) {
      if (count + jump <= ending_sequences && shared.starts[count + jump] + count + jump <= item)
        count += jump;
    }
    return count;
  }

  __device__ void store(accumulator sum, int i, int length) const {
    if constexpr (Type == POOL_SUM) divide(sum.at, slot.type, Real(max(length, 1)));
#pragma unroll
    for (Real &value : sum.at)
      value = length == 0 ? Real(path.params.pad_value) : Type == POOL_SUM ? value : value * sign;
    lane.store_unaligned(y + i * path.params.y_width, fragment::from(sum.at));
  }

  // Adds to `sum` the heads of sequence `i`, from `group` on. Then stores the sequence, or leaves
  // its partial result if it crosses partitions.
  __device__ void combine_heads(accumulator sum, int i, int group) const {
    for (; group < slot.groups && shared.first_sequences[group] == i; group++) {
      const accumulator head = head_of(group);
#pragma unroll
      for (int k = 0; k < N; k++) sum.at[k] = combine<Type>(sum.at[k], head.at[k]);
    }
    if (i < ending_sequences) {
      // A sequence from an earlier block gets NaN. The second pass overwrites that, unless bad
      // offsets keep it from finding the sequence.
      store(shared.starts[i] < 0 ? accumulator::filled_with(NAN) : sum, i,
            shared.starts[i + 1] - shared.starts[i]);
      if (shared.starts[i] >= 0) return;
    }
    if (slot.partitions == 1) return;  // only with bad offsets; there is no scratch
    Real *to = partial_row<Real>(path.params, slot, path.partition, i == ending_sequences) +
               path.first_column + lane.column;
#pragma unroll
    for (int k = 0; k < N; k++) {
      if (lane.has_column(k)) to[k * lane.column_step] = sum.at[k] * sign;
    }
  }

  // `i` is the current sequence, and `begin` and `end` its rows. `end` is -1 if the sequence does
  // not end within this group's share.
  __device__ void run() const {
    const int items = path.rows + ending_sequences,
              share_items = (items + slot.groups - 1) / slot.groups;
    const int first_item = min(lane.group * share_items, items),
              last_item = min(first_item + share_items, items);
    const int last = sequences_before(last_item), last_row = last_item - last;
    int i = sequences_before(first_item), row = first_item - i;
    int begin = shared.starts[i], end = i < last ? shared.starts[i + 1] : -1;
    bool is_head = begin < row;
    const accumulator identity = accumulator::filled_with(neutral<Real>(Type));
    accumulator sum = identity;
    if (lane.is_active() && lane.column == 0) shared.first_sequences[lane.group] = i;

    const char *x = reinterpret_cast<const char *>(static_cast<const T *>(slot.x) +
                                                   path.first_column + lane.column);
#pragma unroll 1
    for (bool goes_on = lane.is_active(); goes_on;) {
      fragment rows[in_flight] = {};
#pragma unroll
      for (int u = 0; u < in_flight; u++) {
        if (row + u < last_row)
          rows[u] = lane.load(reinterpret_cast<const T *>(x + shared.rows[row + u]));
      }
#pragma unroll
      for (int u = 0; u < in_flight; u++, row++) {
#pragma unroll 1
        while (row == end) {
          is_head ? void(head_of(lane.group) = sum) : store(sum, i, end - begin);
          is_head = false, sum = identity, begin = end;
          end = ++i < last ? shared.starts[i + 1] : -1;
        }
        if (!(goes_on = row < last_row)) break;
        const Real weight = shared.weights[row];
#pragma unroll
        for (int k = 0; k < N; k++) {
          const Real next = rows[u].get(k);
          sum.at[k] = Type == POOL_SUM ? fma(next, weight, sum.at[k])
                                       : combine<Type>(sum.at[k], next * weight);
        }
      }
    }
    if (lane.is_active() && is_head) head_of(lane.group) = sum;
    __syncthreads();
    if (!lane.is_active()) return;
    // Each group finishes the sequence that starts in its share and goes on past it. Before that,
    // group 0 finishes the one that came from an earlier block. A loop lets the two share their
    // code.
#pragma unroll 1
    for (int is_own = lane.group > 0 || shared.starts[0] == 0; is_own < 2; is_own++) {
      if (!is_own || (!is_head && begin < last_row))
        combine_heads(is_own ? sum : identity, is_own ? last : 0, lane.group + is_own);
    }
  }
};

// Fills the shared memory. Returns whether all the offsets that this thread saw are valid.
template <class T>
__device__ bool stage_partition(const block_partition &path, staged_partition<T> &shared) {
  const planned_slot &slot = path.slot;
  constexpr int in_flight = 4;
  if (path.rows < 0 || path.rows + path.ending_sequences > shared.items ||
      path.params.sequences == 0)
    return false;
  bool are_offsets_valid = path.rows == 0 || slot.table_rows > 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < path.rows; first += in_flight * block_threads) {
    int64_t ids[in_flight];
    ext::computing<T> weights[in_flight];
#pragma unroll
    for (int u = 0; u < in_flight; u++) {
      const int64_t row = path.first_row + min(first + u * block_threads, path.rows - 1);
      ids[u] = id_at(&slot, row), weights[u] = weight_of<T>(slot, row);
    }
    int bad = -1;
#pragma unroll
    for (int u = 0, row = first; u < in_flight && row < path.rows; u++, row += block_threads) {
      const bool is_valid = is_valid_id(&slot, ids[u]);
      shared.rows[row] = is_valid ? ids[u] * slot.stride * int64_t{sizeof(T)} : 0;
      shared.weights[row] = !is_valid ? NAN : slot.type == POOL_MIN ? -weights[u] : weights[u];
      bad = is_valid ? bad : row;
    }
    if (bad >= 0) check_id(path.params.sink, slot, path.first_row + bad);
  }
#pragma unroll 2
  for (int i = threadIdx.x; i <= path.ending_sequences; i += block_threads) {
    const int64_t sequence = path.first_sequence + i, offset = offset_at(&slot, sequence),
                  before = offset_at(&slot, sequence - (i > 0));
    shared.starts[i] = offset < path.first_row ? -1 : offset - path.first_row;
    are_offsets_valid &=
        i == 0 ? offset <= path.first_row && (sequence > 0 || offset == 0)
               : is_valid_sequence(&slot, path.params.sequences, sequence - 1, before, offset) &&
                     offset >= path.first_row && offset <= path.first_row + path.rows;
  }
  return are_offsets_valid;
}

// The first pass.
template <class T>
__global__ void __launch_bounds__(block_threads,
                                  sizeof(T) == 8 ? 6 : direct_blocks_per_multiprocessor)
    pool_directly(const __grid_constant__ pool_params<slots_per_launch> params) {
  __shared__ staged_partition<T> shared;
  const block_work work = params.find_work();
  if (skip_idle_block(params, work)) return;
  const block_partition path(params, work, slack);
  path.note_crossing();
  if (!__syncthreads_and(stage_partition(path, shared))) return pool_among_bad_offsets<T>(path);
  with_lane_layout(path.slot.layout, [&](auto layout) {
    if (is_max_or_min(path.slot.type))
      return group_pool<T, decltype(layout)::value, POOL_MAX>{path, shared}.run();
    group_pool<T, decltype(layout)::value, POOL_SUM>{path, shared}.run();
  });
}

}  // namespace

ext_status pool_direct_gpu(ext_call *call, const pool_job *job) {
  return ext::with_float_type(job->dtype, [&](auto zero) {
    using T = decltype(zero);
    return for_each_launch<slots_per_launch>(
        call, *job, pool_method::direct,
        [&](const auto &params) { return launch_pool<T>(pool_directly<T>, params, job->stream); });
  });
}
