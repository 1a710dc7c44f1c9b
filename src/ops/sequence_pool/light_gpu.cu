// The first kernel of runs.cuh, with a block for each strip of each run.
#include "run.cuh"

namespace runs {
namespace {

constexpr int max_rescued_rows = 1 << 12;  // which one thread reads in some milliseconds

// Among bad offsets, slowly pools the sequences whose own are valid. The others get NaN.
template <class T>
__device__ __noinline__ void rescue(const launch_header &l, const slot &s, int64_t first, int count,
                                    uint32_t strip) {
  using Real = ext::computing<T>;
  int widest = s.lanes * chunk_bytes / sizeof(T);
  int64_t first_column = int64_t{strip} * widest;
  int width = ext_min(widest, s.width - first_column), each = max(width, 1);
#pragma unroll 1
  for (int item = threadIdx.x; item < count * each; item += blockDim.x) {
    int64_t sequence = first + item / each, column = first_column + item % each;
    int64_t begin = offset_at(&s, sequence), end = offset_at(&s, sequence + 1);
    Real result[] = {NAN};
    if (!is_valid_sequence(&s, l.sequences, sequence, begin, end)) {
      ext::report(l.sink, bad_offsets(&s, l.sequences, sequence, begin, end));
    } else if (begin == end) {
      result[0] = l.pad_value;
    } else if (end - begin <= max_rescued_rows && width > 0) {
      result[0] = pool_column<T>(s, column, begin, end - begin);
    }
    if (width > 0)
      static_cast<T *>(l.y)[sequence * l.y_width + s.column + column] = ext::narrow<T>(result[0]);
  }
}

template <class T, int Capacity>
__global__ void __launch_bounds__(block_threads, light_processor_blocks)
    pool_light(const __grid_constant__ launch<Capacity> l) {
  using Run = run<T, true>;
  prepare_heavy_blocks(l);
  uint32_t round = Capacity > 1 ? blockIdx.x / l.round_blocks : 0;
  uint32_t block = blockIdx.x - round * l.round_blocks;
  int place = l.slot_of(block, l.starts);
  const slot &s = l.slots[place];
  block += round * (l.starts[place + 1] - l.starts[place]) - l.starts[place];
  uint32_t number = s.strips > 1 ? block / s.strips : block;
  if (number >= s.runs) return;

  Run r(l, s, number, block - number * s.strips);
  if (threadIdx.x == 0 && s.run_sequences > 32) prefetch(r.entry(0), r.entry(r.count));
  bool is_valid = r.has_valid_ends(), is_heavy = is_valid && r.end - r.begin > s.heavy_rows;
  if (is_valid && !is_heavy && threadIdx.x == 0 && s.strips == 1)
    prefetch_rows<T>(s, r.begin, r.end);
  if (is_valid && r.strip == 0 && threadIdx.x >= blockDim.x - 32)
    leave_notes(l, s, number, r.begin, r.end);
  if (!is_valid || !r.survey()) return rescue<T>(l, s, r.first, r.count, r.strip);

  if (!is_heavy) {
    r.reduce([&](int i, const typename Run::total &sum) {
      r.me.store(r.y_row(i) + r.me.first, r.me.result_of(sum, r.bound(i + 1) - r.bound(i)));
    });
  }
  // A heavy run gets NaN for now, which stays if bad offsets spoil the notes.
  if (!r.is_busy() || (r.listed() == r.count && !is_heavy)) return;
#pragma unroll 1
  for (int i = r.group; i < r.count; i += s.groups) {
    bool is_empty = r.bound(i) == r.bound(i + 1);
    if (is_empty || is_heavy)
      r.me.store(r.y_row(i) + r.me.first,
                 Run::part::from(Run::total::all(is_empty ? l.pad_value : NAN).at));
  }
}

}  // namespace

template <int Capacity>
ext_status enqueue_light(const pool_job &job, const launch<Capacity> &l) {
  return ext::with_float_type(job.dtype, [&](auto zero) {
    pool_light<decltype(zero)>
        <<<l.blocks, block_threads, l.shared_bytes, static_cast<cudaStream_t>(job.stream)>>>(l);
    return launch_status();
  });
}

template ext_status enqueue_light(const pool_job &, const launch<1> &);
template ext_status enqueue_light(const pool_job &, const concat_launch &);

}  // namespace runs
