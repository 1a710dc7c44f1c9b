// The pools of lookups on a GPU. They read rows straight into registers, as those are too scattered
// to pay for the tiles of walk.cuh.
//
// A block cuts its partition of the path once more, into an equal part for each group of threads. A
// group loads its rows a few at a time, whatever sequences they are in, and stores each sequence
// that lies within its part. For one that crosses parts, the group in which it starts adds the
// others' *heads*, which they leave in shared memory.
#include "finish.cuh"

namespace {

constexpr int slack = 32;  // rows; see partition_of_path

// A block's shared memory. Rows count from its first.
template <class T>
struct staged_path {
  static constexpr int steps = max_direct_steps + slack;
  int16_t bounds[1 + steps];  // where each sequence starts, or -1 if that was in an earlier block
  int16_t firsts[block_threads];     // each group's first sequence
  int64_t rows[steps];               // where each lies in the table, in bytes
  ext::computing<T> weights[steps];  // NaN for a bad id
  alignas(16) char heads[block_threads * (sizeof(T) == 4 ? 1 : 2) * PACK_BYTES];
};

// A min is the max of the negated rows, which keeps the code short enough for the instruction
// cache.
template <class T, lane_layout Layout, pool_kind Type>
struct group_pool {
  using Real = ext::computing<T>;
  using fragment = typename group_lane<T, Layout>::fragment;
  static constexpr int N = group_lane<T, Layout>::N, in_flight = N == 1 ? 8 : 4;
  using accumulator = real_array<Real, N>;

  const partition_of_path &p;
  staged_path<T> &shared;
  const planned_slot &s = p.s;
  group_lane<T, Layout> lane{s.lanes, s.groups, p.columns};
  int finished = p.finished;
  Real sign = Type == POOL_MAX && s.type == POOL_MIN ? -1 : 1;
  T *y = y_row<T>(p.l, s, p.first_sequence) + p.first_column + lane.column;

  __device__ accumulator &head_of(int group) const {
    return reinterpret_cast<accumulator *>(
        shared.heads)[threadIdx.x + (group - int(lane.group)) * s.lanes];
  }

  // How many sequences end before a step of the path.
  __device__ int sequences_before(int step) const {
    int count = 0;
    for (int jump = 1 << (31 - __clz(finished | 1)); jump > 0; jump /= 2) {
      if (count + jump <= finished && shared.bounds[count + jump] + count + jump <= step)
        count += jump;
    }
    return count;
  }

  __device__ void store(accumulator sum, int i, int length) const {
    if constexpr (Type == POOL_SUM) divide(sum.at, s.type, Real(max(length, 1)));
#pragma unroll
    for (Real &value : sum.at)
      value = length == 0 ? Real(p.l.pad_value) : Type == POOL_SUM ? value : value * sign;
    lane.store_unaligned(y + i * p.l.y_width, fragment::from(sum.at));
  }

  // Adds the heads of sequence `i`, from a group on, and stores it or leaves its partial result.
  __device__ void join_groups(accumulator sum, int i, int group) const {
    for (; group < s.groups && shared.firsts[group] == i; group++) {
      const accumulator head = head_of(group);
#pragma unroll
      for (int k = 0; k < N; k++) sum.at[k] = combine<Type>(sum.at[k], head.at[k]);
    }
    if (i < finished) {  // with NaN if it has partial results, in case bad offsets spoil their join
      store(shared.bounds[i] < 0 ? accumulator::filled_with(NAN) : sum, i,
            shared.bounds[i + 1] - shared.bounds[i]);
      if (shared.bounds[i] >= 0) return;
    }
    if (s.partitions == 1) return;  // as only bad offsets would have it
    Real *to = partial_row<Real>(p.l, s, p.partition, i == finished) + p.first_column + lane.column;
#pragma unroll
    for (int k = 0; k < N; k++) {
      if (lane.has_column(k)) to[k * lane.column_step] = sum.at[k] * sign;
    }
  }

  __device__ void run() const {
    const int steps = p.rows + finished, each = (steps + s.groups - 1) / s.groups;
    const int first_step = min(lane.group * each, steps), last_step = min(first_step + each, steps);
    const int last = sequences_before(last_step), last_row = last_step - last;
    int i = sequences_before(first_step), row = first_step - i;
    int begin = shared.bounds[i], end = i < last ? shared.bounds[i + 1] : -1;
    bool is_head = begin < row;
    const accumulator nothing = accumulator::filled_with(neutral<Real>(Type));
    accumulator sum = nothing;
    if (lane.is_active() && lane.column == 0) shared.firsts[lane.group] = i;

    const char *x =
        reinterpret_cast<const char *>(static_cast<const T *>(s.x) + p.first_column + lane.column);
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
          is_head = false, sum = nothing, begin = end;
          end = ++i < last ? shared.bounds[i + 1] : -1;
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
    // The first group also starts the sequence that came from an earlier block.
#pragma unroll 1
    for (int is_own = lane.group > 0 || shared.bounds[0] == 0; is_own < 2; is_own++) {
      if (!is_own || (!is_head && begin < last_row))
        join_groups(is_own ? sum : nothing, is_own ? last : 0, lane.group + is_own);
    }
  }
};

// Fills the shared memory, and gives whether this thread found all sound.
template <class T>
__device__ bool stage(const partition_of_path &p, staged_path<T> &shared) {
  const planned_slot &s = p.s;
  constexpr int in_flight = 4;
  if (p.rows < 0 || p.rows + p.finished > shared.steps || p.l.sequences == 0) return false;
  bool is_sound = p.rows == 0 || s.table_rows > 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < p.rows; first += in_flight * block_threads) {
    int64_t ids[in_flight];
    ext::computing<T> weights[in_flight];
#pragma unroll
    for (int u = 0; u < in_flight; u++) {
      const int64_t row = p.first_row + min(first + u * block_threads, p.rows - 1);
      ids[u] = id_at(&s, row), weights[u] = weight_of<T>(s, row);
    }
    int bad = -1;
#pragma unroll
    for (int u = 0, row = first; u < in_flight && row < p.rows; u++, row += block_threads) {
      const bool is_valid = is_valid_id(&s, ids[u]);
      shared.rows[row] = is_valid ? ids[u] * s.stride * int64_t{sizeof(T)} : 0;
      shared.weights[row] = !is_valid ? NAN : s.type == POOL_MIN ? -weights[u] : weights[u];
      bad = is_valid ? bad : row;
    }
    if (bad >= 0) check_id(p.l.sink, s, p.first_row + bad);
  }
#pragma unroll 2
  for (int i = threadIdx.x; i <= p.finished; i += block_threads) {
    const int64_t sequence = p.first_sequence + i, bound = offset_at(&s, sequence),
                  before = offset_at(&s, sequence - (i > 0));
    shared.bounds[i] = bound < p.first_row ? -1 : bound - p.first_row;
    is_sound &= i == 0 ? bound <= p.first_row && (sequence > 0 || bound == 0)
                       : is_valid_sequence(&s, p.l.sequences, sequence - 1, before, bound) &&
                             bound >= p.first_row && bound <= p.first_row + p.rows;
  }
  return is_sound;
}

template <class T>
__global__ void __launch_bounds__(block_threads, sizeof(T) == 8 ? 6 : direct_processor_blocks)
    pool_directly(const __grid_constant__ pool_launch<slots_per_launch> l) {
  __shared__ staged_path<T> shared;
  const assignment own = l.own_assignment();
  if (leaves_as_spare(l, own)) return;
  const partition_of_path p(l, own, slack);
  p.note_crossing();
  if (!__syncthreads_and(stage(p, shared))) return rescue<T>(p);
  with_lane_layout(p.s.layout, [&](auto layout) {
    if (has_winners(p.s.type))
      return group_pool<T, decltype(layout)::value, POOL_MAX>{p, shared}.run();
    group_pool<T, decltype(layout)::value, POOL_SUM>{p, shared}.run();
  });
}

}  // namespace

ext_status pool_direct_gpu(ext_call *call, const pool_job *job) {
  return ext::with_float_type(job->dtype, [&](auto zero) {
    using T = decltype(zero);
    return for_each_launch<slots_per_launch>(call, *job, method::direct, [&](const auto &l) {
      return launch_pool<T>(pool_directly<T>, l, job->stream);
    });
  });
}
