// Writes the entries of embedding_pool's gradient on a GPU, and checks its ids and offsets. An id
// whose sequence has bad offsets gets a term of NaN. A bad id gets no row, and NaN for its weight.
#include "arithmetic.cuh"
#include "checks.cuh"
#include "embedding_pool.h"

namespace {

constexpr int threads = 256;  // each takes one id, and checks one sequence

// The weights' gradients for a warp's ids, each of which one lane has. Groups of lanes share a row.
template <class T>
__device__ void write_weights_grad(const lookup_slot &s, int64_t row, const T *picked,
                                   scaled_row term) {
  using Real = ext::computing<T>;
  const int width_bits = 64 - __clzll(ext_max(s.slot.width - 1, 0));
  const int lanes = 1 << min(max(width_bits - 3, 0), 5),
            lane = threadIdx.x % lanes;  // 8 columns each
  Real own = NAN;
  for (int turn = 0; turn < lanes; turn++) {
    auto of_turn = [&](const void *row) {
      return reinterpret_cast<const T *>(
          __shfl_sync(~0U, reinterpret_cast<uintptr_t>(row), turn, lanes));
    };
    const T *a = of_turn(picked), *b = of_turn(term.row);
    Real sum = a && b ? 0 : NAN;
#pragma unroll 8
    for (int64_t c = lane; a && b && c < s.slot.width; c += lanes)
      sum = fma(ext::widen(a[c]), ext::widen(b[c]), sum);
    sum = ext::lane_sum(sum, lanes);
    if (turn == lane) own = sum;
  }
  if (row < s.slot.rows)
    static_cast<T *>(s.weights_grad)[row] = ext::narrow<T>(own * Real(term.factor));
}

template <class T>
__global__ void __launch_bounds__(threads)
    write_entries(const __grid_constant__ lookup_grad job, const lookup_slot *slots,
                  const __grid_constant__ table_grad g,
                  const __grid_constant__ ext_fault_sink sink) {
  int low = 0;
  for (int high = job.slot_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (slots[middle].first_block <= blockIdx.x ? low : high) = middle;
  }
  const lookup_slot s = slots[low];
  const pool_slot &slot = s.slot;
  const int64_t row = (blockIdx.x - s.first_block) * threads + threadIdx.x;
  if (row < ext_max(job.sequences, 1)) check_sequence(sink, slot, job.sequences, row);

  scaled_row term{};
  const T *picked = nullptr;
  if (row < slot.rows) {
    if (check_id(sink, slot, row)) picked = row_of<T>(slot, row);
    const int64_t sequence = sequence_of(&slot, job.sequences, row);
    const int64_t begin = offset_at(&slot, sequence),
                  end = offset_at(&slot, ext_min(sequence + 1, job.sequences));
    if (begin <= row && row < end && is_valid_sequence(&slot, job.sequences, sequence, begin, end))
      term = unweighted_term(&job, &slot, sizeof(T), row, sequence, end - begin);
    if (s.summed >= 0) {
      job.terms[s.first_entry + row] = {term.row, term.factor * weight_of<T>(slot, row)};
      g.keys[s.first_key + row] =
          key_of(&g, &g.tables_on_gpu[s.summed], id_at(&slot, row), s.first_entry + row);
    }
  }
  if (s.weights_grad) write_weights_grad(s, row, picked, term);
}

}  // namespace

ext_status write_entries_gpu(ext_call *call, const lookup_grad *job, const table_grad *g) {
  int64_t blocks = 0;
  for (lookup_slot *s = job->slots; s < job->slots + job->slot_count; s++) {
    s->first_block = blocks;
    blocks += ext_ceil_div(ext_max(ext_max(s->slot.rows, job->sequences), 1), threads);
  }
  if (blocks == 0) return EXT_OK;
  if (blocks > INT32_MAX)
    return ext_fail(EXT_INVALID_ARGUMENT, "there are too many ids for one launch");
  const lookup_slot *slots;
  ext_fault_sink sink;
  EXT_TRY(upload(call, job->slots, job->slot_count, g->stream, slots));
  EXT_TRY(ext_fault_sink_open(call, describe_bad_slot, &sink));
  return ext::with_float_type(job->dtype, [&](auto zero) {
    return launch_kernel(false, write_entries<decltype(zero)>,
                         {unsigned(blocks), threads, 0, g->stream}, *job, slots, *g, sink);
  });
}
