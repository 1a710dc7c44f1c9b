// Two kernels, so that no thread's work depends on how skewed the lengths are.
//
// pool_short gives each sequence a thread per 16 bytes of a row. It checks the offsets, and pools
// the sequences of up to short_rows rows. pool_long gives each block a fixed stretch of rows, and
// pools what the longer sequences have in it. A sequence that crosses stretches leaves a share in
// each; the block that finishes last adds them, always in the same order.
#include <algorithm>

#include "pool_gpu.cuh"

namespace {

constexpr int rows_in_flight = 8;          // per thread
constexpr int short_rows = 128;            // so one thread waits on memory at most 16 times
constexpr int min_stretch = 512;           // keeps the shares under 1% of the input
constexpr int max_rows_per_thread = 1024;  // bounds the length of a float32 sum
constexpr int wanted_long_blocks = 1024;   // about what a large GPU runs at once

struct slot : pool_slot {
  int64_t stretch;      // in rows
  int64_t first_share;  // each stretch has two rows: for a sequence it continues, and one it starts
  uint32_t first_short_block, first_long_block;
  uint16_t lanes;  // pool_long's threads across a row, a power of two
  bool packed;     // whether rows can be read 16 bytes at a time
};

// Slots travel as kernel parameters, so nothing is copied from the host.
template <int Capacity>
struct launch {
  void *out, *shares;
  uint32_t *arrivals;  // per long block: how many shares of the sequence that it starts are in
  int64_t sequences, out_width, first_slot_number;
  double pad_value;
  ext_fault_sink sink;
  uint32_t slot_count, long_blocks;
  slot slots[Capacity];
};

template <class Real, int N>
struct values {
  Real at[N];
};

template <pool_kind Type, class Real>
__device__ Real combine(Real kept, Real next) {
  if constexpr (Type == POOL_SUM) {
    return kept + next;
#if __CUDA_ARCH__ >= 800
  } else if constexpr (std::is_same_v<Real, float>) {
    if constexpr (Type == POOL_MAX) asm("max.NaN.f32 %0, %0, %1;" : "+f"(kept) : "f"(next));
    if constexpr (Type == POOL_MIN) asm("min.NaN.f32 %0, %0, %1;" : "+f"(kept) : "f"(next));
    return kept;
#endif
  } else {
    return (Type == POOL_MAX ? next > kept : next < kept) || next != next ? next : kept;
  }
}

template <class Real>
__device__ Real combine(pool_kind type, Real kept, Real next) {
  return type == POOL_MAX   ? combine<POOL_MAX>(kept, next)
         : type == POOL_MIN ? combine<POOL_MIN>(kept, next)
                            : kept + next;
}

// Adding -0 changes nothing, not even another -0.
template <class Real>
__device__ Real neutral(pool_kind type) {
  return type == POOL_MAX ? -INFINITY : type == POOL_MIN ? INFINITY : -0.0F;
}

template <pool_kind Type, class T, int N>
__device__ values<ext::computing<T>, N> reduce_as(const T *from, int count, int64_t step) {
  using Real = ext::computing<T>;
  values<Real, N> total;
#pragma unroll
  for (int i = 0; i < N; i++) total.at[i] = neutral<Real>(Type);
#pragma unroll 1
  for (; count > 0; count -= rows_in_flight) {
    ext::pack<T, N> rows[rows_in_flight] = {};
#pragma unroll
    for (int r = 0; r < rows_in_flight; r++, from += step) {
      if (r < count) rows[r] = ext::pack<T, N>::load(from);
    }
    Real block[N];
#pragma unroll
    for (int r = 0; r < rows_in_flight; r++) {
      if (r >= count) break;
#pragma unroll
      for (int i = 0; i < N; i++)
        block[i] = r ? combine<Type>(block[i], rows[r].get(i)) : rows[0].get(i);
    }
#pragma unroll
    for (int i = 0; i < N; i++) total.at[i] = combine<Type>(total.at[i], block[i]);
  }
  return total;
}

// Reduces `count` packs that lie `step` elements apart.
template <class T, int N>
__device__ values<ext::computing<T>, N> reduce(pool_kind type, const T *from, int count,
                                               int64_t step) {
  if (type == POOL_MAX) return reduce_as<POOL_MAX, T, N>(from, count, step);
  if (type == POOL_MIN) return reduce_as<POOL_MIN, T, N>(from, count, step);
  return reduce_as<POOL_SUM, T, N>(from, count, step);
}

template <class T, int N>
__device__ void finish(T *to, values<ext::computing<T>, N> total, pool_kind type, int64_t length) {
  using Real = ext::computing<T>;
  if (length > 1 && (type == POOL_AVERAGE || type == POOL_SQRT)) {
    Real divisor = type == POOL_SQRT ? sqrt(static_cast<Real>(length)) : static_cast<Real>(length);
#pragma unroll
    for (int i = 0; i < N; i++) total.at[i] /= divisor;
  }
  auto packed = ext::pack<T, N>::from(total.at);
  if (packed.is_aligned(to)) return packed.store(to);
#pragma unroll
  for (int i = 0; i < N; i++) to[i] = packed.raw(i);
}

template <class T, int N, class Launch>
__device__ void pool_short_slot(const Launch &l, int number) {
  const slot &s = l.slots[number];
  // A slot with no columns, or no sequences, still has its offsets checked.
  uint64_t packs = ext_max(s.width / N, 1);
  uint64_t item = uint64_t{blockIdx.x - s.first_short_block} * block_threads + threadIdx.x;
  int64_t sequence = item / packs, column = item % packs * N;
  if (sequence >= ext_max(l.sequences, 1)) return;

  int64_t begin = offset_at(&s, sequence), end = l.sequences ? offset_at(&s, sequence + 1) : begin;
  bool valid = is_valid_sequence(&s, l.sequences, sequence, begin, end);
  if (!valid && column == 0) {
    ext::report(l.sink,
                bad_offsets(&s, l.first_slot_number + number, l.sequences, sequence, begin, end));
  }
  if (l.sequences == 0 || s.width == 0) return;
  if (end > begin && s.type == POOL_FIRST) end = begin + 1;
  if (end > begin && s.type == POOL_LAST) begin = end - 1;

  // A long sequence gets NaN for now, which stays if bad offsets hide it from pool_long.
  int count = valid && end - begin <= short_rows ? end - begin : 0;
  auto total =
      reduce<T, N>(s.type, static_cast<const T *>(s.x) + begin * s.width + column, count, s.width);
  if (count == 0) {
#pragma unroll
    for (int i = 0; i < N; i++) total.at[i] = valid && begin == end ? l.pad_value : NAN;
  }
  finish<T, N>(static_cast<T *>(l.out) + sequence * l.out_width + s.column + column, total, s.type,
               count);
}

template <class T, int Capacity>
__global__ void __launch_bounds__(block_threads, 4)
    pool_short(const __grid_constant__ launch<Capacity> l) {
  for (uint64_t i = uint64_t{blockIdx.x} * block_threads + threadIdx.x; i < l.long_blocks;
       i += uint64_t{gridDim.x} * block_threads)
    l.arrivals[i] = 0;
  let_next_start();
  int number = slot_of_block(l.slots, l.slot_count, &slot::first_short_block);
  if (l.slots[number].packed) {
    pool_short_slot<T, 16 / sizeof(T)>(l, number);
  } else {
    pool_short_slot<T, 1>(l, number);
  }
}

// Combines the threads that share a column. The first `lanes` threads get the results.
template <class Real, int N>
__device__ void reduce_block(values<Real, N> &total, pool_kind type, int lanes) {
  __shared__ Real exchange[N][block_threads];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; i++) {
    for (int distance = 16; distance >= lanes; distance /= 2)
      total.at[i] = combine(type, total.at[i], __shfl_xor_sync(~0U, total.at[i], distance));
    exchange[i][threadIdx.x] = total.at[i];
  }
  __syncthreads();
  if (threadIdx.x >= lanes) return;
#pragma unroll 1
  for (int other = threadIdx.x + 32; other < block_threads; other += 32) {
#pragma unroll
    for (int i = 0; i < N; i++) total.at[i] = combine(type, total.at[i], exchange[i][other]);
  }
}

template <class T, int N, class Launch>
struct long_block {
  using Real = ext::computing<T>;
  const Launch &l;
  const slot &s;
  uint32_t tiles, stretch_number;
  int group, groups;  // threads are `groups` rows of `s.lanes`
  int64_t column;

  __device__ long_block(const Launch &l, const slot &s) : l(l), s(s) {
    uint32_t block = blockIdx.x - s.first_long_block;
    tiles = ext_ceil_div(s.width / N, 32);
    stretch_number = block / tiles;
    group = threadIdx.x / s.lanes;
    groups = block_threads / s.lanes;
    column = (int64_t{block % tiles} * 32 + threadIdx.x % s.lanes) * N;
  }

  __device__ Real *share(int64_t stretch, bool starts_there) const {
    return static_cast<Real *>(l.shares) + s.first_share + (2 * stretch + starts_there) * s.width +
           column;
  }

  // Leaves this block's share. If it was the last one missing, gives the whole sequence's result.
  __device__ bool join(values<Real, N> &total, int64_t first, int64_t last) const {
    if (group == 0 && column < s.width) {
#pragma unroll
      for (int i = 0; i < N; i++) share(stretch_number, stretch_number == first)[i] = total.at[i];
      __threadfence();
    }
    __syncthreads();
    uint32_t *arrivals = &l.arrivals[blockIdx.x - (stretch_number - first) * tiles];
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(arrivals, 1) == last - first)) return false;
    __threadfence();

    // In double, since the count of shares has no bound.
    double sums[N];
#pragma unroll
    for (int i = 0; i < N; i++) sums[i] = neutral<double>(s.type);
    for (int64_t k = first + group; k <= last && column < s.width; k += groups) {
#pragma unroll
      for (int i = 0; i < N; i++)
        sums[i] = combine<double>(s.type, sums[i], __ldcg(share(k, k == first) + i));
    }
#pragma unroll
    for (int i = 0; i < N; i++) total.at[i] = sums[i];
    reduce_block(total, s.type, s.lanes);
    return true;
  }

  __device__ void pool(int64_t sequence, int64_t start, int64_t stop) const {
    int64_t begin = offset_at(&s, sequence), end = offset_at(&s, sequence + 1);
    int64_t row = ext_max(begin, start) + group;
    int count =
        column < s.width ? (static_cast<int>(ext_min(end, stop) - row) + groups - 1) / groups : 0;
    auto total = reduce<T, N>(s.type, static_cast<const T *>(s.x) + row * s.width + column, count,
                              groups * s.width);
    reduce_block(total, s.type, s.lanes);
    wait_for_previous();
    if ((begin < start || end > stop) && !join(total, begin / s.stretch, (end - 1) / s.stretch))
      return;
    if (group == 0 && column < s.width) {
      finish<T, N>(static_cast<T *>(l.out) + sequence * l.out_width + s.column + column, total,
                   s.type, end - begin);
    }
  }

  __device__ void run() const {
    __shared__ uint32_t long_ones[block_threads / 32];  // a bit per sequence of this round
    int64_t start = stretch_number * s.stretch, stop = ext_min(start + s.stretch, s.rows);
    bool more = true;
    for (int64_t first = sequence_at(s, l.sequences, start); more; first += block_threads) {
      int64_t mine = first + threadIdx.x;
      int64_t begin = mine < l.sequences ? offset_at(&s, mine) : stop,
              end = mine < l.sequences ? offset_at(&s, mine + 1) : stop;
      bool is_long = begin < stop && end > start &&
                     is_valid_sequence(&s, l.sequences, mine, begin, end) &&
                     end - begin > short_rows;
      more = !__syncthreads_or(end >= stop);
      long_ones[threadIdx.x / 32] = __ballot_sync(~0U, is_long);
      __syncthreads();
#pragma unroll 1
      for (int word = 0; word < block_threads / 32; word++) {
        for (uint32_t bits = long_ones[word]; bits != 0; bits &= bits - 1)
          pool(first + word * 32 + __ffs(bits) - 1, start, stop);
      }
    }
  }
};

template <class T, int Capacity>
__global__ void __launch_bounds__(block_threads, 3)
    pool_long(const __grid_constant__ launch<Capacity> l) {
  const slot &s = l.slots[slot_of_block(l.slots, l.slot_count, &slot::first_long_block)];
  if (s.packed) {
    long_block<T, 16 / sizeof(T), launch<Capacity>>(l, s).run();
  } else {
    long_block<T, 1, launch<Capacity>>(l, s).run();
  }
  if (blockIdx.x == 0) wait_for_previous();  // so that what follows this kernel follows both
}

struct totals {
  int64_t short_blocks, long_blocks, shares;
};

template <class T>
slot plan_slot(const pool_slot &given, int64_t sequences, int64_t bytes_per_block, totals &so_far) {
  constexpr int N = 16 / sizeof(T);
  slot s{given,
         0,
         so_far.shares,
         static_cast<uint32_t>(so_far.short_blocks),
         static_cast<uint32_t>(so_far.long_blocks),
         1,
         given.width % N == 0 && ext::pack<T>::is_aligned(given.x)};
  int64_t packs = s.packed ? s.width / N : s.width;
  so_far.short_blocks += ext_ceil_div(ext_max(sequences, 1) * ext_max(packs, 1), block_threads);
  if (s.rows <= short_rows || s.type >= POOL_FIRST || packs == 0 || sequences == 0) return s;

  while (s.lanes < ext_min(packs, 32)) s.lanes *= 2;
  int64_t tile_bytes = ext_min(packs, 32) * (s.packed ? 16 : sizeof(T));
  s.stretch = std::clamp<int64_t>(bytes_per_block / tile_bytes, min_stretch,
                                  max_rows_per_thread * (block_threads / s.lanes));
  int64_t stretches = ext_ceil_div(s.rows, s.stretch);
  so_far.long_blocks += stretches * ext_ceil_div(packs, 32);
  if (stretches > 1) so_far.shares += 2 * stretches * s.width;
  return s;
}

template <class T, int Capacity>
ext_status launch_slots(ext_call *call, const pool_job &job, int64_t first) {
  launch<Capacity> l{job.out,       nullptr,       nullptr,
                     job.sequences, job.out_width, job.is_concat ? first : -1,
                     job.pad_value};
  EXT_TRY(ext_fault_sink_open(call, describe_bad_offsets, &l.sink));
  l.slot_count = ext_min(job.slot_count - first, Capacity);
  const pool_slot *slots = job.slots + first;
  int64_t bytes = 0;
  for (uint32_t i = 0; i < l.slot_count; i++) bytes += slots[i].rows * slots[i].width * sizeof(T);
  totals all{};
  for (uint32_t i = 0; i < l.slot_count; i++)
    l.slots[i] = plan_slot<T>(slots[i], job.sequences, bytes / wanted_long_blocks, all);
  if (ext_max(all.short_blocks, all.long_blocks) > INT32_MAX)
    return ext_fail(EXT_INVALID_ARGUMENT, "the result is too large for one launch");

  l.long_blocks = all.long_blocks;
  if (l.long_blocks > 0) {
    size_t share_bytes = all.shares * sizeof(ext::computing<T>);
    l.shares = ext_scratch(call, share_bytes + l.long_blocks * sizeof *l.arrivals);
    if (!l.shares) return ext_last_status();
    l.arrivals = reinterpret_cast<uint32_t *>(static_cast<char *>(l.shares) + share_bytes);
  }
  auto stream = static_cast<cudaStream_t>(job.stream);
  pool_short<T><<<all.short_blocks, block_threads, 0, stream>>>(l);
  if (l.long_blocks > 0) launch_early<pool_long<T, Capacity>>(l.long_blocks, stream, l);
  return EXT_OK;
}

}  // namespace

ext_status pool_gpu(ext_call *call, const pool_job *job) {
  return ext::with_float_type(job->dtype, [&](auto zero) {
    using T = decltype(zero);
    if (job->slot_count == 1) return launch_slots<T, 1>(call, *job, 0);
    for (int64_t first = 0; first < job->slot_count; first += slots_per_launch)
      EXT_TRY((launch_slots<T, slots_per_launch>(call, *job, first)));
    return EXT_OK;
  });
}
