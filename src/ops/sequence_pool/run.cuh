// How a block pools a strip of one run, or of the part of it that lies in a stretch.
//
// Each group of threads takes one short sequence after another. For the others, the rows are cut
// evenly among the groups, and those whose cuts fall in a sequence take its rows by turns.
#pragma once

#include "columns.cuh"

namespace runs {

constexpr int spare_rows = 8;  // a group takes so many in the time that it takes to join groups

template <class T, bool IsAligned>
struct run {
  using Columns = columns<T, IsAligned>;
  using total = typename Columns::total;
  using part = typename Columns::part;
  static constexpr int N = Columns::N, in_flight = IsAligned ? 8 : 4;

  const launch_header &l;
  const slot &s;
  uint32_t strip;
  int64_t first;       // sequence
  int count;           // of sequences
  int64_t begin, end;  // rows
  int group = threadIdx.x * s.inverse_lanes >> 15, lane = threadIdx.x - group * s.lanes;
  bool has_long = false;
  Columns me{s, (int64_t{strip} * s.lanes + lane) * N};

  __device__ run(const launch_header &l, const slot &s, uint32_t number, uint32_t strip)
      : l(l),
        s(s),
        strip(strip),
        first(int64_t{number} * s.run_sequences),
        count(ext_min(s.run_sequences, l.sequences - first)),
        begin(offset_at(&s, first)),
        end(offset_at(&s, first + count)) {}

  // Where sequence `i` starts. Rows count from `begin`, and stop one beyond either end.
  __device__ static int &bound(int i) { return shared_at<int>(0)[i + 1]; }
  __device__ static int &listed() { return *shared_at<int>(0); }

  __device__ const void *entry(int i) const {
    return static_cast<const char *>(s.offsets) +
           (first + i) * (s.offsets_dtype == EXT_INT64 ? 8 : 4);
  }

  __device__ bool is_busy() const { return group < s.groups && me.count > 0; }
  __device__ T *y_row(int i) const {
    return static_cast<T *>(l.y) + (first + i) * l.y_width + s.column;
  }

  // Whether the run's own ends are valid, as if it were one sequence.
  __device__ bool has_valid_ends() const {
    return (first == 0 ? begin == 0 : begin >= 0) && begin <= end &&
           (first + count == l.sequences ? end == s.rows : end <= s.rows);
  }

  template <class Index>
  __device__ void load_bounds_as() const {
    constexpr int in_flight = 4;
    const Index *from = static_cast<const Index *>(s.offsets) + first;
#pragma unroll 1
    for (int i = threadIdx.x; i <= count; i += in_flight * blockDim.x) {
      Index entries[in_flight];
#pragma unroll
      for (int k = 0; k < in_flight; k++) entries[k] = __ldg(from + min(i + k * blockDim.x, count));
#pragma unroll
      for (int k = 0; k < in_flight; k++) {
        if (i + k * blockDim.x <= count)
          bound(i + k * blockDim.x) = entries[k] < begin ? -1
                                      : entries[k] > end ? rows() + 1
                                                         : int(entries[k] - begin);
      }
    }
  }

  __device__ int rows() const { return end - begin; }
  __device__ int cut() const { return max(uint32_t(rows() + s.groups - 1) / s.groups, 1); }

  // The rows of a short sequence, at most. With cuts, a group may take twice a cut's length.
  __device__ int short_rows() const { return 2 * cut() + (spare_rows << s.fold_bits); }

  // Fills the bounds, and lists the short sequences that have rows here; their order changes no
  // result. Gives whether the bounds never fall.
  __device__ bool survey() {
    if (threadIdx.x == 0) listed() = 0;
    s.offsets_dtype == EXT_INT64 ? load_bounds_as<int64_t>() : load_bounds_as<int32_t>();
    int most = short_rows();
    bool falls = false;
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; (i & -32) < count; i += blockDim.x) {
      int from = bound(min(i, count)), to = bound(min(i + 1, count));
      int length = min(to, rows()) - max(from, 0);
      bool is_short = length > 0 && length <= most;
      falls |= to < from;
      has_long |= length > most;
      uint32_t chosen = __ballot_sync(~0U, is_short);
      int place = threadIdx.x % 32 == 0 ? atomicAdd(&listed(), __popc(chosen)) : 0;
      place = __shfl_sync(~0U, place, 0) + __popc(chosen & ((1U << threadIdx.x % 32) - 1));
      if (is_short) shared_at<uint16_t>(l.list_at)[place] = i;
    }
    has_long = __syncthreads_or(has_long);
    return !__syncthreads_or(falls);
  }

  // The sequence that holds a row.
  __device__ int sequence_at(int row) const {
    int i = 0;
#pragma unroll 1
    for (int jump = 1 << (31 - __clz(count)); jump > 0; jump /= 2) {
      if (i + jump < count && bound(i + jump) <= row) i += jump;
    }
    return i;
  }

  // Gives way 0 the total of `ways` neighbouring groups. The whole block calls it.
  __device__ void join_ways(total &sum, int way, int ways) const {
    constexpr int fan = 8;
    total *totals = shared_at<total>(l.totals_at) + threadIdx.x;
#pragma unroll 1
    for (int gap = 1; gap < s.groups; gap *= fan) {
      bool takes = (way & (gap * fan - 1)) == 0;
      if (!takes && (way & (gap - 1)) == 0) *totals = sum;
      __syncthreads();
      int others = takes ? min(ways - way, gap * fan) : 0;
#pragma unroll 1
      for (int i = gap; i < others; i += gap) {
        total other = totals[i * s.lanes];
        me.add(sum, &other);
      }
    }
  }

  // Calls `finish(i, total)` for each sequence that has rows here.
  template <class Finish>
  __device__ void reduce(Finish finish) const {
#pragma unroll 1
    for (int next = group, shorts = is_busy() ? listed() : 0; next < shorts; next += s.groups) {
      int i = shared_at<uint16_t>(l.list_at)[next];
      int start = max(bound(i), 0), length = min(bound(i + 1), rows()) - start;
      finish(i, me.template reduce<in_flight>(me.piece_of(begin + start, length)));
    }
    if (!has_long) return;

    uint32_t each = cut();
    int i = sequence_at(group * each), start = max(bound(i), 0), stop = min(bound(i + 1), rows());
    int way = 0, ways = 0;
    piece own{};
    if (is_busy() && group * each < rows() && stop - start > short_rows()) {
      int before = (start + each - 1) / each;
      way = group - before;
      ways = (stop + each - 1) / each - before;
      own = me.piece_of(begin + start, stop - start, way, ways);
    }
    total sum = me.template reduce<in_flight>(own);
    join_ways(sum, way, ways);
    if (way == 0 && ways > 0) finish(i, sum);
  }
};

}  // namespace runs
