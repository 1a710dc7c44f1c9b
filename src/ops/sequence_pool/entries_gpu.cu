// Writes the entries of embedding_pool's gradient on a GPU: for each id its sort key, its term and
// its weight's gradient. See embedding_pool.h.
//
// The same kernel checks the ids and offsets. An id whose sequence has bad offsets gets a term of
// NaN. A bad id adds to no row of its table, and its weight's gradient is NaN.
#include "../upload.cuh"
#include "arithmetic.cuh"
#include "checks.cuh"
#include "embedding_pool.h"

namespace {

// A thread takes several ids, so that their loads overlap, and checks as many sequences.
constexpr int threads = 256, ids_per_thread = 4;

// Each lane of a warp passes two rows, and gets their dot product, or NaN if either is null. A lane
// that read its own rows alone would not coalesce with its neighbours. So a group of lanes works
// through its members' pairs together, with each lane loading N columns at a time.
template <class T, int N>
__device__ ext::computing<T> dot_products(const T *own_a, const T *own_b, int64_t width) {
  using Real = ext::computing<T>;
  using pack = ext::pack<T, N>;
  constexpr int in_flight = 4;
  // The group's size: the least power of two from 4 to 32 that covers a row.
  const int lanes = 1 << min(max(64 - __clzll(ext_max(width / N - 1, 0)), 2), 5),
            lane = threadIdx.x & (lanes - 1);
  Real own_product = NAN;
  for (int member = 0; member < lanes; member += in_flight) {
    const T *a[in_flight], *b[in_flight];
    Real sums[in_flight] = {};
#pragma unroll
    for (int u = 0; u < in_flight; u++) {
      a[u] = reinterpret_cast<const T *>(
          __shfl_sync(~0U, reinterpret_cast<uintptr_t>(own_a), member + u, lanes));
      b[u] = reinterpret_cast<const T *>(
          __shfl_sync(~0U, reinterpret_cast<uintptr_t>(own_b), member + u, lanes));
    }
    for (int64_t c = lane * N; c < width; c += lanes * N) {
      pack of_a[in_flight] = {}, of_b[in_flight] = {};
#pragma unroll
      for (int u = 0; u < in_flight; u++) {
        if (a[u] && b[u]) of_a[u] = pack::load(a[u] + c), of_b[u] = pack::load(b[u] + c);
      }
#pragma unroll
      for (int i = 0; i < in_flight * N; i++)
        sums[i / N] = fma(of_a[i / N].get(i % N), of_b[i / N].get(i % N), sums[i / N]);
    }
#pragma unroll
    for (int u = 0; u < in_flight; u++) {
      const Real sum = ext::lane_sum(sums[u], lanes);
      if (lane == member + u && own_a && own_b) own_product = sum;
    }
  }
  return own_product;
}

// The same, in whole packs if all of the warp's rows allow it.
template <class T>
__device__ __noinline__ ext::computing<T> dot_products(const T *a, const T *b, int64_t width) {
  const uintptr_t bits =
      reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b) | width * sizeof(T);
  return __all_sync(~0U, bits % PACK_BYTES == 0)
             ? dot_products<T, PACK_BYTES / sizeof(T)>(a, b, width)
             : dot_products<T, 1>(a, b, width);
}

// Each block takes some consecutive ids of one slot.
template <class T, bool HasWeightsGrad>
__global__ void __launch_bounds__(threads, HasWeightsGrad ? 2 : 4)
    write_entries(const __grid_constant__ lookup_grad job, const lookup_slot *__restrict__ slots,
                  const __grid_constant__ table_grad grad,
                  const __grid_constant__ ext_fault_sink sink) {
  // A binary search for this block's slot.
  int number = 0;
  for (int left = job.slot_count; left > 1; left -= left / 2)
    number += slots[number + left / 2].first_block <= blockIdx.x ? left / 2 : 0;
  const lookup_slot &lookup = slots[number];
  const pool_slot &slot = lookup.slot;
  int64_t rows[ids_per_thread], row_sequences[ids_per_thread], ids[ids_per_thread] = {};
#pragma unroll
  for (int i = 0; i < ids_per_thread; i++) {
    rows[i] = ((blockIdx.x - lookup.first_block) * ids_per_thread + i) * threads + threadIdx.x;
    if (rows[i] < slot.rows) ids[i] = id_at(&slot, rows[i]);
  }
  find_sequences_of_rows(&slot, job.sequences, ids_per_thread, rows, row_sequences);
#pragma unroll
  for (int i = 0; i < ids_per_thread; i++) {
    const int64_t row = rows[i], sequence = row_sequences[i];
    if (row < ext_max(job.sequences, 1)) check_sequence(sink, slot, job.sequences, row);
    const int64_t begin = offset_at(&slot, sequence),
                  end = offset_at(&slot, ext_min(sequence + 1, job.sequences));
    const bool exists = row < slot.rows,
               is_found = exists && (is_valid_id(&slot, ids[i]) || check_id(sink, slot, row));
    scaled_row term{};
    if (begin <= row && row < end && is_valid_sequence(&slot, job.sequences, sequence, begin, end))
      term = unweighted_term(&job, &slot, sizeof(T), row, sequence, end - begin);
    if (exists && lookup.summed_index >= 0) {
      job.terms[lookup.first_entry + row] = {term.row, term.factor * weight_of<T>(slot, row)};
      grad.keys[lookup.first_key + row] = make_key(&grad, &grad.tables_on_gpu[lookup.summed_index],
                                                   ids[i], lookup.first_entry + row);
    }
    if (!HasWeightsGrad || !lookup.weights_grad) continue;
    const T *table_row = is_found ? static_cast<const T *>(slot.x) + ids[i] * slot.stride : nullptr;
    const auto product = dot_products(table_row, static_cast<const T *>(term.row), slot.width);
    if (exists) static_cast<T *>(lookup.weights_grad)[row] = ext::narrow<T>(product * term.factor);
  }
}

}  // namespace

ext_status write_entries_gpu(ext_call *call, const lookup_grad *job, const table_grad *grad) {
  int64_t blocks = 0;
  bool has_weights_grad = false;
  for (lookup_slot *lookup = job->slots; lookup < job->slots + job->slot_count; lookup++) {
    has_weights_grad |= lookup->weights_grad != nullptr;
    lookup->first_block = blocks;
    blocks += ext_ceil_div(ext_max(ext_max(lookup->slot.rows, job->sequences), 1),
                           threads * ids_per_thread);
  }
  if (blocks == 0) return EXT_OK;
  if (blocks > INT32_MAX)
    return ext_fail(EXT_INVALID_ARGUMENT, "there are too many ids for one launch");
  const lookup_slot *slots;
  ext_fault_sink sink;
  EXT_TRY(upload_to_scratch(call, job->slots, job->slot_count, grad->stream, slots));
  EXT_TRY(ext_fault_sink_open(call, describe_pool_fault, &sink));
  return ext::with_float_type(job->dtype, [&](auto zero) {
    using T = decltype(zero);
    return launch_kernel(/*is_early=*/false,
                         has_weights_grad ? write_entries<T, true> : write_entries<T, false>,
                         {unsigned(blocks), threads, 0, grad->stream}, *job, slots, *grad, sink);
  });
}
