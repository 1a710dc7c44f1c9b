// check_slots vets the offsets, so that write_gradients may trust them or else write only NaN.
//
// write_gradients gives each block a fixed stretch of x_grad's rows and a tile of its columns, so
// no block's work depends on how skewed the lengths are. Within it a short sequence goes to a team
// of threads, and a long one to all. A max or min must see a whole sequence to find its winners: a
// block reads past its stretch for a short one, and for a long one the blocks hold a contest, whose
// result does not depend on the order in which they come.
#include <algorithm>

#include "pool_gpu.cuh"

namespace {

constexpr int block_bytes = 1 << 16;    // of x_grad: enough to hide the search for its sequences
constexpr int plain_tile_bytes = 512;   // a warp's widest store
constexpr int winner_tile_bytes = 256;  // narrower, since a max or min's stretches are longer
constexpr int min_column_bytes = 1024;  // of such a stretch: keeps the contests under 1% of x
constexpr int min_member_rows = 4;      // a team grows while each member has about this many
constexpr int max_member_rows = 32;     // beyond which the other teams would wait for this one
constexpr int max_reread_rows = 128;    // two blocks read so many sooner than they hold a contest
constexpr int offsets_per_check = 4 * block_threads;  // a few loads in flight for each thread

struct slot : pool_slot {
  void *x_grad;
  int64_t first_contest;  // there is one for each stretch and column
  uint32_t first_block, tiles;
  int stretch;  // in rows
  int16_t number;
  uint8_t lane_bits;  // 2^lane_bits threads lie across a tile
  bool packed;        // whether rows can be moved 16 bytes at a time
};

using row_number = unsigned long long;  // as atomics want it

// Slots travel as kernel parameters, so nothing is copied from the host.
template <int Capacity>
struct launch {
  const void *y_grad;
  int64_t sequences, y_width;
  ext_fault_sink sink;
  // Per contest, which belongs to the stretch where its sequence starts: 1 + the best row so far.
  row_number *leaders;
  uint32_t *arrivals;  // per block: how many have entered the contests that it starts
  bool *found_bad;     // per block of check_slots
  int64_t contests;
  uint32_t slot_count, blocks, checks_per_slot;
  slot slots[Capacity];
};

template <int Capacity>
__global__ void __launch_bounds__(block_threads)
    check_slots(const __grid_constant__ launch<Capacity> l) {
  let_next_start();
  const slot &s = l.slots[blockIdx.y];
  bool bad = false;
#pragma unroll 4
  for (int64_t i = blockIdx.x * block_threads + threadIdx.x; i < ext_max(l.sequences, 1);
       i += gridDim.x * block_threads) {
    int64_t begin = offset_at(&s, i), end = offset_at(&s, ext_min(i + 1, l.sequences));
    if (is_valid_sequence(&s, l.sequences, i, begin, end)) continue;
    if (!bad) ext::report(l.sink, bad_offsets(&s, s.number, l.sequences, i, begin, end));
    bad = true;
  }
  uint32_t block = blockIdx.y * gridDim.x + blockIdx.x;
  l.found_bad[block] = __syncthreads_or(bad);

  int64_t first = block * block_threads + threadIdx.x, step = gridDim.y * gridDim.x * block_threads;
  for (int64_t i = first; i < l.contests; i += step) l.leaders[i] = 0;
  for (int64_t i = first; i < l.blocks; i += step) l.arrivals[i] = 0;
}

// A row's bid to be its column's winner. A min is the max of the negated values.
template <class Real, class Row = int>
struct bid {
  Real value;
  Row row;

  // A total order, so it does not matter in which order bids meet.
  __device__ bool beats(bid other) const {
    if (value != value) return other.value == other.value || row < other.row;
    return value > other.value || (value == other.value && row < other.row);
  }
};

template <class T, int N, class Launch>
struct block_writer {
  using Real = ext::computing<T>;
  using pack = ext::pack<T, N>;
  static constexpr int rows_in_flight = N > 1 ? 4 : 8;  // per thread, as registers allow

  // A sequence, or as much of it as this block reads. Rows count from the start of the stretch.
  struct piece {
    int64_t sequence, length;
    int begin, end;
    bool is_contested;
  };

  const Launch &l;
  const slot &s;
  int64_t start, first_column;
  int rows, lanes;

  __device__ block_writer(const Launch &l, const slot &s) : l(l), s(s), lanes(1 << s.lane_bits) {
    uint32_t block = blockIdx.x - s.first_block;
    start = int64_t{block / s.tiles} * s.stretch;
    rows = ext_min(s.stretch, s.rows - start);
    first_column = int64_t{block % s.tiles} * lanes * N;
  }

  // Threads are groups of `lanes`, and each group takes a row at a time.
  __device__ int group() const { return threadIdx.x >> s.lane_bits; }
  __device__ int groups() const { return block_threads >> s.lane_bits; }
  __device__ int64_t column() const { return first_column + (threadIdx.x & (lanes - 1)) * N; }
  __device__ int64_t index_of(int row) const { return (start + row) * s.width + column(); }
  __device__ Real sign() const { return s.type == POOL_MIN ? -1 : 1; }

  __device__ const T *gradient_of(int64_t sequence) const {
    return static_cast<const T *>(l.y_grad) + sequence * l.y_width + s.column;
  }

  __device__ piece piece_of(int64_t sequence) const {
    int64_t begin = offset_at(&s, sequence) - start, end = offset_at(&s, sequence + 1) - start;
    bool is_read_whole = has_winners(s.type) && end - begin <= max_reread_rows;
    bool is_contested = has_winners(s.type) && !is_read_whole && (begin < 0 || end > rows);
    if (is_read_whole) return {sequence, end - begin, int(begin), int(end), false};
    return {sequence, end - begin, begin < 0 ? 0 : int(begin), end > rows ? rows : int(end),
            is_contested};
  }

  __device__ pack load_gradient(int64_t sequence) const {
    const T *from = gradient_of(sequence) + column();
    if (pack::is_aligned(from)) return pack::load(from);
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; i++) elements[i] = from[i];
    return pack::from_raw(elements);
  }

  // Stores `value_of(row)` in this thread's rows, of those that `team` groups share.
  template <class F>
  __device__ void write(int begin, int end, int team, F value_of) const {
    if (column() >= s.width) return;
    int row = max(begin, 0) + (group() & (team - 1));
    T *to = static_cast<T *>(s.x_grad) + index_of(row);
#pragma unroll 1
    for (end = min(end, rows); row < end; row += team, to += team * s.width)
      value_of(row).store(to);
  }

  // For every pool but max and min.
  __device__ void spread(const piece &p, int team) const {
    if (column() >= s.width) return;
    pack gradient = load_gradient(p.sequence);
    if (s.type == POOL_AVERAGE || s.type == POOL_SQRT) {
      Real length = p.length, divisor = s.type == POOL_SQRT ? sqrt(length) : length, values[N];
#pragma unroll
      for (int i = 0; i < N; i++) values[i] = gradient.get(i) / divisor;
      gradient = pack::from(values);
    }
    if (s.type < POOL_FIRST) return write(p.begin, p.end, team, [&](int) { return gradient; });
    int64_t chosen =
        s.type == POOL_FIRST ? offset_at(&s, p.sequence) : offset_at(&s, p.sequence + 1) - 1;
    write(p.begin, p.end, team, [&](int row) { return start + row == chosen ? gradient : pack{}; });
  }

  // Finds the best rows among those of the team's members in this warp, which must all call it.
  __device__ void find_best(const piece &p, int team, bid<Real> (&best)[N]) const {
    int row = p.begin + (group() & (team - 1)), end = column() < s.width ? p.end : row;
#pragma unroll
    for (int i = 0; i < N; i++) best[i] = {-INFINITY, row < end ? row : INT32_MAX};
    const T *from = static_cast<const T *>(s.x) + index_of(row);
#pragma unroll 1
    while (row < end) {
      pack loaded[rows_in_flight] = {};
#pragma unroll
      for (int r = 0; r < rows_in_flight; r++, from += team * s.width) {
        if (row + r * team < end) loaded[r] = pack::load(from);
      }
#pragma unroll
      for (int r = 0; r < rows_in_flight; r++, row += team) {
#pragma unroll
        for (int i = 0; i < N; i++) {
          Real next = loaded[r].get(i) * sign(), kept = best[i].value;
          if (row < end && !(next <= kept) && kept == kept) best[i] = {next, row};
        }
      }
    }
#pragma unroll 1
    for (int distance = lanes; distance < min(team * lanes, 32); distance *= 2) {
#pragma unroll
      for (int i = 0; i < N; i++) {
        bid<Real> other{__shfl_xor_sync(~0U, best[i].value, distance),
                        __shfl_xor_sync(~0U, best[i].row, distance)};
        if (other.beats(best[i])) best[i] = other;
      }
    }
  }

  // A max or min by one team.
  __device__ void reward_short(const piece &p, int team) const {
    pack gradient = column() < s.width && p.begin < p.end ? load_gradient(p.sequence) : pack{};
    bid<Real> best[N];
    find_best(p, team, best);
    write(p.begin, p.end, team, [&](int row) {
      T elements[N];
#pragma unroll
      for (int i = 0; i < N; i++) elements[i] = best[i].row == row ? gradient.raw(i) : T{};
      return pack::from_raw(elements);
    });
  }

  // Makes `mine` the leader of column `c`, unless the leader beats it.
  __device__ void challenge(row_number *leader, bid<Real, row_number> mine, int64_t c) const {
    for (row_number seen = 0, found; (found = atomicCAS(leader, seen, mine.row + 1)) != seen;) {
      seen = found;
      Real value = ext::widen(static_cast<const T *>(s.x)[(seen - 1) * s.width + c]) * sign();
      if (!mine.beats({value, seen - 1})) return;
    }
  }

  // A max or min by the whole block, which writes zeros, and then has a thread for each winner.
  __device__ void reward_long(const piece &p) const {
    __shared__ bid<Real> bids[N * block_threads];
    bid<Real> best[N];
    find_best(p, groups(), best);
    write(p.begin, p.end, groups(), [](int) { return pack{}; });
    __syncthreads();  // the bids for an earlier piece may still be being read
#pragma unroll
    for (int i = 0; i < N; i++) bids[threadIdx.x * N + i] = best[i];
    __syncthreads();

    int64_t c = first_column + threadIdx.x;
    bool has_column = threadIdx.x < lanes * N && c < s.width;
    bid<Real> winner = bids[threadIdx.x];
    for (int other = max(lanes, 32); has_column && other < block_threads; other += max(lanes, 32)) {
      if (bids[other * N + threadIdx.x].beats(winner)) winner = bids[other * N + threadIdx.x];
    }
    row_number row = start + winner.row;

    if (p.is_contested) {
      int64_t begin = offset_at(&s, p.sequence), first = begin / s.stretch,
              last = (begin + p.length - 1) / s.stretch;
      row_number *leader = &l.leaders[s.first_contest + first * s.width + c];
      if (has_column) challenge(leader, {winner.value, row}, c);
      __threadfence();  // so that the last block's gradient lands on top of this one's zeros
      __syncthreads();
      uint32_t *arrivals = &l.arrivals[blockIdx.x - (start / s.stretch - first) * s.tiles];
      if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(arrivals, 1) == last - first)) return;
      __threadfence();
      if (has_column) row = __ldcg(leader) - 1;
    }
    if (has_column && (p.is_contested || (0 <= winner.row && winner.row < rows)))
      static_cast<T *>(s.x_grad)[row * s.width + c] = gradient_of(p.sequence)[c];
  }

  // Writes what a sequence per thread, from `first` on, have in the stretch: `covered` rows.
  __device__ void write_window(int64_t first, int covered) const {
    __shared__ uint8_t shorts[block_threads], longs[block_threads];  // in any order
    __shared__ int short_count, long_count;
    int64_t mine = first + threadIdx.x;
    bool is_here = mine < l.sequences && offset_at(&s, mine) < start + rows &&
                   offset_at(&s, mine) < offset_at(&s, mine + 1);
    int count = __syncthreads_count(is_here), team = 1;
    while (team * lanes < 32 && 2 * team * min_member_rows * count <= covered) team *= 2;

    if (threadIdx.x == 0) short_count = long_count = 0;
    __syncthreads();
    if (is_here) {
      piece p = piece_of(mine);
      if (p.is_contested || p.end - p.begin > team * max_member_rows) {
        longs[atomicAdd(&long_count, 1)] = threadIdx.x;
      } else {
        shorts[atomicAdd(&short_count, 1)] = threadIdx.x;
      }
    }
    __syncthreads();

#pragma unroll 1
    for (int done = 0; done < short_count; done += groups() / team) {
      int i = done + group() / team;
      piece p = i < short_count ? piece_of(first + shorts[i]) : piece{};
      if (has_winners(s.type)) {
        reward_short(p, team);
      } else if (i < short_count) {
        spread(p, team);
      }
    }
#pragma unroll 1
    for (int i = 0; i < long_count; i++) {
      piece p = piece_of(first + longs[i]);
      has_winners(s.type) ? reward_long(p) : spread(p, groups());
    }
  }

  __device__ void run(const bool *found_bad) const {
    int64_t first = sequence_at(s, l.sequences, start);  // in bounds, whatever the offsets
    wait_for_previous();
    if (__syncthreads_or(threadIdx.x < l.checks_per_slot && found_bad[threadIdx.x])) {
      Real nans[N];
#pragma unroll
      for (int i = 0; i < N; i++) nans[i] = NAN;
      return write(0, rows, groups(), [&](int) { return pack::from(nans); });
    }
    for (int64_t row = start, stop = start + rows; row < stop;) {
      int64_t reached = offset_at(&s, ext_min(first + block_threads, l.sequences));
      if (reached == row) {  // a run of empty sequences, which may be of any length
        first = sequence_at(s, l.sequences, row);
        continue;
      }
      write_window(first, ext_min(reached, stop) - row);
      first += block_threads;
      row = reached;
    }
  }
};

template <class T, int Capacity>
__global__ void __launch_bounds__(block_threads, 4)
    write_gradients(const __grid_constant__ launch<Capacity> l) {
  int number = slot_of_block(l.slots, l.slot_count, &slot::first_block);
  const slot &s = l.slots[number];
  const bool *found_bad = l.found_bad + number * l.checks_per_slot;
  if (s.packed) {
    block_writer<T, 16 / sizeof(T), launch<Capacity>>(l, s).run(found_bad);
  } else {
    block_writer<T, 1, launch<Capacity>>(l, s).run(found_bad);
  }
}

// Adds the slot's blocks and contests to the totals.
template <class T>
slot plan_slot(const pool_grad_slot &given, int64_t &blocks, int64_t &contests) {
  slot s{given.forward, given.x_grad, contests, static_cast<uint32_t>(blocks)};
  s.number = given.number;
  s.packed = s.width * sizeof(T) % 16 == 0 && ext::pack<T>::is_aligned(s.x) &&
             ext::pack<T>::is_aligned(s.x_grad);
  int64_t row_bytes = s.width * sizeof(T), tile_bytes = s.packed ? 16 : sizeof(T);
  int64_t widest = has_winners(s.type) ? winner_tile_bytes : plain_tile_bytes;
  for (; tile_bytes < ext_min(row_bytes, widest); tile_bytes *= 2) s.lane_bits++;
  s.stretch = block_bytes / tile_bytes;
  if (has_winners(s.type)) s.stretch = ext_max(s.stretch, min_column_bytes / sizeof(T));

  int64_t stretches = ext_ceil_div(s.rows, s.stretch), tiles = ext_ceil_div(row_bytes, tile_bytes);
  s.tiles = tiles;
  blocks += stretches * tiles;
  if (has_winners(s.type) && stretches > 1) contests += (stretches - 1) * s.width;
  return s;
}

template <class T, int Capacity>
ext_status launch_slots(ext_call *call, const pool_grad_job &job, int64_t first) {
  launch<Capacity> l{job.y_grad, job.sequences, job.y_width};
  EXT_TRY(ext_fault_sink_open(call, describe_bad_offsets, &l.sink));
  l.slot_count = ext_min(job.slot_count - first, Capacity);
  int64_t blocks = 0;
  for (uint32_t i = 0; i < l.slot_count; i++)
    l.slots[i] = plan_slot<T>(job.slots[first + i], blocks, l.contests);
  if (blocks > INT32_MAX)
    return ext_fail(EXT_INVALID_ARGUMENT, "the result is too large for one launch");
  l.blocks = blocks;
  // A block of write_gradients has a thread for each check of its slot.
  int64_t items = ext_max(job.sequences, (l.contests + blocks) / l.slot_count);
  l.checks_per_slot = std::clamp<int64_t>(ext_ceil_div(items, offsets_per_check), 1, block_threads);

  size_t bytes = l.contests * sizeof *l.leaders + l.blocks * sizeof *l.arrivals +
                 l.slot_count * l.checks_per_slot * sizeof *l.found_bad;
  l.leaders = static_cast<row_number *>(ext_scratch(call, bytes));
  if (!l.leaders) return ext_last_status();
  l.arrivals = reinterpret_cast<uint32_t *>(l.leaders + l.contests);
  l.found_bad = reinterpret_cast<bool *>(l.arrivals + l.blocks);

  auto stream = static_cast<cudaStream_t>(job.stream);
  check_slots<<<dim3(l.checks_per_slot, l.slot_count), block_threads, 0, stream>>>(l);
  if (l.blocks > 0) launch_early<write_gradients<T, Capacity>>(l.blocks, stream, l);
  return EXT_OK;
}

}  // namespace

ext_status pool_grad_gpu(ext_call *call, const pool_grad_job *job) {
  return ext::with_float_type(job->dtype, [&](auto zero) {
    using T = decltype(zero);
    if (job->slot_count == 1) return launch_slots<T, 1>(call, *job, 0);
    for (int64_t first = 0; first < job->slot_count; first += slots_per_launch)
      EXT_TRY((launch_slots<T, slots_per_launch>(call, *job, first)));
    return EXT_OK;
  });
}
