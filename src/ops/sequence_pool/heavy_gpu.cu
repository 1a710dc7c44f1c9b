// The second kernel of runs.cuh, with a block for each strip of each stretch. A sequence that
// crosses stretches leaves a share in each. The block that leaves the last joins them, always in
// the same order.
#include "run.cuh"

namespace runs {
namespace {

template <class T, bool IsAligned>
struct heavy_run : run<T, IsAligned> {
  using Run = run<T, IsAligned>;
  using Run::l, Run::s, Run::me, Run::Run;
  using typename Run::total;

  __device__ total *share_of(uint32_t stretch, bool starts_there) const {
    int64_t row = (2 * int64_t{stretch} + starts_there - 1) * s.strips + this->strip;
    return static_cast<total *>(l.shares) + s.first_share + row * s.lanes + this->lane;
  }

  // From L2, where the other blocks have left it.
  __device__ static total read_share(const total *from) {
    total share;
#pragma unroll
    for (int i = 0; i < sizeof share / sizeof(uint4); i++)
      reinterpret_cast<uint4 *>(&share)[i] = __ldcg(reinterpret_cast<const uint4 *>(from) + i);
    return share;
  }

  __device__ total add_shares(uint32_t first, uint32_t last) const {
    constexpr int in_flight = 8 * chunk_bytes / sizeof(total);
    const total nothing = total::all(neutral<ext::computing<T>>(s.type));
    total sum = nothing;
#pragma unroll 1
    for (uint32_t next = first + this->group; next <= last; next += in_flight * s.groups) {
      total shares[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; i++) {
        uint32_t at = next + i * s.groups;
        shares[i] = at <= last ? read_share(share_of(at, at == first)) : nothing;
      }
      me.template add<in_flight>(sum, shares);
    }
    return sum;
  }

  // Counts this block's share of sequence `i`, and finishes the sequence if no other is missing.
  __device__ void hand_in(int i, uint32_t stretch) const {
    int64_t from = offset_at(&s, this->first + i), to = offset_at(&s, this->first + i + 1);
    if (!is_valid_sequence(&s, l.sequences, this->first + i, from, to)) return;
    uint32_t first = from / s.stretch, last = (to - 1) / s.stretch;
    bool is_last = false;
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      is_last =
          atomicAdd(&l.arrivals[blockIdx.x - (stretch - first) * s.strips], 1) == last - first;
      __threadfence();
    }
    if (!__syncthreads_or(is_last)) return;
    total sum = this->is_busy() ? add_shares(first, last) : total{};
    this->join_ways(sum, this->group, this->is_busy() ? min(s.groups, last - first + 1) : 0);
    if (this->group == 0 && this->is_busy())
      me.store(this->y_row(i) + me.first, me.result_of(sum, to - from));
  }

  __device__ void pool(uint32_t stretch) {
    int64_t start = int64_t{stretch} * s.stretch;
    if (!this->has_valid_ends() || this->end - this->begin <= s.heavy_rows) return;
    this->begin = ext_max(this->begin, start);
    this->end = ext_min(this->end, start + s.stretch);
    if (this->begin >= this->end || !this->survey()) return;
    int rows = this->rows();
    this->reduce([&](int i, const total &sum) {
      int from = this->bound(i), to = this->bound(i + 1);
      if (from >= 0 && to <= rows)
        return me.store(this->y_row(i) + me.first, me.result_of(sum, to - from));
      *share_of(stretch, from >= 0) = sum;
    });
#pragma unroll 1
    for (int side = 0; side < 2; side++) {
      int i = this->sequence_at(side ? rows - 1 : 0);
      if (side ? this->bound(i) >= 0 && this->bound(i + 1) > rows : this->bound(i) < 0)
        hand_in(i, stretch);
    }
    __syncthreads();
  }
};

template <class T, bool IsAligned, int Capacity>
__global__ void __launch_bounds__(block_threads, heavy_processor_blocks)
    pool_heavy(const __grid_constant__ launch<Capacity> l) {
  int place = l.slot_of(blockIdx.x, l.heavy_starts);
  const slot &s = l.slots[place];
  uint32_t block = blockIdx.x - l.heavy_starts[place], stretch = block / s.strips;
  // A heavy run that has rows here holds a note of this stretch, or the first of the next.
  int way = threadIdx.x % 32;
  int64_t at = int64_t{stretch} * s.stretch_notes + way;
  bool has_note = way <= s.stretch_notes && at * s.note_rows < s.rows;
  wait_for_previous_kernel();
  uint32_t note = has_note ? __ldcg(&l.notes[s.first_note + at]) : no_run;
  // After bad offsets a note may be unwritten, so nothing that it names is trusted.
  bool is_new = (__shfl_up_sync(~0U, note, 1) != note || way == 0) && note < s.runs;
#pragma unroll 1
  for (uint32_t left = __ballot_sync(~0U, is_new); left; left &= left - 1) {
    uint32_t number = __shfl_sync(~0U, note, __ffs(left) - 1);
    heavy_run<T, IsAligned>(l, s, number, block - stretch * s.strips).pool(stretch);
  }
}

}  // namespace

template <int Capacity>
ext_status enqueue_heavy(const pool_job &job, const launch<Capacity> &l) {
  return ext::with_float_type(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    auto kernel = pool_heavy<T, true, Capacity>;
    if constexpr (Capacity > 1) kernel = l.is_bundled ? pool_heavy<T, false, Capacity> : kernel;
    return launch_kernel(true, kernel,
                         {l.heavy_blocks, block_threads, size_t(l.shared_bytes), job.stream}, l);
  });
}

template ext_status enqueue_heavy(const pool_job &, const launch<1> &);
template ext_status enqueue_heavy(const pool_job &, const concat_launch &);

}  // namespace runs
