// first and last on a GPU. They read one row of each sequence, so blocks share out the sequences.
#include "lanes.cuh"

namespace {

// A slot with no columns, or no sequences, still has its offsets checked.
template <class T, int Capacity>
__global__ void __launch_bounds__(block_threads)
    pick_rows(const __grid_constant__ launch<Capacity> l) {
  place own = l.own_place();
  const slot &s = own.s;
  if (own.stretch >= s.stretches) return;
  int64_t first_column = own.first_column, first = int64_t{own.stretch} * s.stretch;
  int count = ext_min(s.stretch, l.sequences - first);

  // Each sequence's row, or one of these.
  constexpr int64_t empty = -1, bad = -2;
  __shared__ int64_t chosen[picks_in_flight * block_threads];
  if (count == 0 && threadIdx.x == 0) check_sequence(l, s, 0);
  for (int i = threadIdx.x; i < count; i += block_threads) {
    int64_t begin = offset_at(&s, first + i), end = offset_at(&s, first + i + 1);
    chosen[i] = !check_sequence(l, s, first + i) ? bad
                : begin == end                   ? empty
                : s.type == POOL_FIRST           ? begin
                                                 : end - 1;
  }
  __syncthreads();
  with_lane_kind(s, [&](auto kind) {
    lane<T, decltype(kind)::value> me(s, own.columns);
    using part = typename decltype(me)::part;
    if (!me.is_busy()) return;
    const T *x = static_cast<const T *>(s.x) + first_column + me.column;
    T *y = y_row<T>(l, s, first) + first_column + me.column;
    part rows[picks_in_flight];
#pragma unroll
    for (int k = 0, i = me.group; k < picks_in_flight; k++, i += s.groups) {
      int64_t row = i < count ? chosen[i] : empty;
      ext::computing<T> filler[me.N];
#pragma unroll
      for (auto &value : filler) value = row == bad ? NAN : l.pad_value;
      rows[k] = part::from(filler);
      if (row >= 0) rows[k] = me.load(x + row * s.stride);
    }
#pragma unroll
    for (int k = 0, i = me.group; k < picks_in_flight; k++, i += s.groups) {
      if (i < count) me.store_anywhere(y + i * l.y_width, rows[k]);
    }
  });
}

}  // namespace

ext_status pick_gpu(ext_call *call, const pool_job *job) {
  return ext::with_float_type(job->dtype, [&](auto zero) {
    using T = decltype(zero);
    return for_each_launch(call, *job, nullptr, [](const auto &l, cudaStream_t stream) {
      pick_rows<T><<<l.blocks, block_threads, 0, stream>>>(l);
      return launch_status();
    });
  });
}
