// The steps of emb_layernorm_grad.h. Measuring takes up to a warp per token. After that no thread
// needs another: each follows a chunk down a few columns, so one kernel serves any width.
#include <algorithm>

#include "strip.cuh"

namespace {

constexpr int block_threads = 128;
// On a multiprocessor. More warps hide the lookups' latency better than more registers do.
constexpr int resident_blocks = 8;
constexpr int64_t filling_threads = 1 << 17;  // about what a large GPU then runs at once
constexpr int min_chunk = 8;      // tokens; shorter chunks only move the work to the join
constexpr int lane_strips = 4;    // per lane and token, over which the sums across lanes are spread
constexpr int block_strips = 32;  // a lane's sums move on to a double this often, for wide rows
constexpr int clear_strips = 16;  // per thread, over which starting a block is spread
constexpr int join_packs = 8;     // a cache line; a warp's other lanes share out the partial sums
constexpr int join_batch = 8;     // partial sums that a lane fetches before it waits for any

static_assert(sizeof(gradient_job) + 64 <= 4096, "with its other arguments, it must fit a launch");

template <class Real>
struct alignas(16) record {
  const void *rows[RECORDED_ROWS];
  Real mean, factor, shift;  // x = (v - mean) * factor + shift
  Real offset, slope;        // the means of g and of g * x
};

// Gives the means over a row of the terms that `add(strip, sums)` adds, to all of a token's lanes.
template <class Strip, int Count, class Add>
__device__ void row_means(int64_t hidden, int lanes, typename Strip::real (&means)[Count],
                          Add add) {
  using Real = typename Strip::real;
  double totals[Count] = {};
  for (int64_t column = (threadIdx.x & (lanes - 1)) * Strip::N; column < hidden;) {
    Real sums[Count] = {};
#pragma unroll 1
    for (int n = 0; n < block_strips && column < hidden; n++, column += lanes * Strip::N)
      add(Strip{column, hidden}, sums);
#pragma unroll
    for (int i = 0; i < Count; i++) totals[i] += sums[i];
  }
#pragma unroll
  for (int i = 0; i < Count; i++)
    means[i] = ext::lane_sum(static_cast<Real>(totals[i]), lanes) / static_cast<Real>(hidden);
}

// Finds a token's rows, and writes its keys. It gives whether all ids are valid; a bad one gets a
// row of y_grad, which is safe to read.
template <class T>
__device__ bool look_up(const gradient_job &job, const ext_fault_sink &sink, int64_t token,
                        int lanes, const void **rows) {
  const embedding_job &forward = job.forward;
  int64_t batch = token / forward.positions, position = token - batch * forward.positions;
  int lane = threadIdx.x & (lanes - 1), bad = 0;
  for (int k = lane; k < forward.table_count; k += lanes) {
    const lookup &from = job.lookups[k];
    int64_t id = id_at(&from, batch, position);
    bool valid = id >= 0 && id < from.rows;
    rows[k] = valid ? static_cast<const T *>(from.table) + id * forward.hidden : job.y_grad;
    if (!valid) ext::report(sink, bad_id(&from, k, batch, position));
    bad += !valid;
  }
  for (int list = lane; list < job.sorted_lists; list += lanes) {
    target to = target_of(&job, list);
    job.keys[list * forward.tokens + token] =
        key_of(&job, to, id_at(&job.lookups[to.table], batch, position), token);
  }
  __syncwarp();
  return ext::lane_sum(bad, lanes) == 0;
}

// Two passes over the token's rows, of which the second finds them in the cache.
template <class Strip>
__device__ void measure_token(const gradient_job &job, const ext_fault_sink &sink, int lanes) {
  using Real = typename Strip::real;
  constexpr int N = Strip::N;
  const embedding_job &forward = job.forward;
  __shared__ const void *block_rows[block_threads * RECORDED_ROWS];
  const void **rows = block_rows + (threadIdx.x & -lanes) * RECORDED_ROWS;
  // Spare lanes repeat the last token, as a sum across lanes needs the whole warp.
  int64_t thread = int64_t{blockIdx.x} * block_threads + threadIdx.x;
  int64_t token = ext_min(thread >> (__ffs(lanes) - 1), forward.tokens - 1);
  bool valid = look_up<typename Strip::element>(job, sink, token, lanes, rows);

  Real mean[1];
  row_means<Strip>(forward.hidden, lanes, mean, [&](Strip at, Real(&sum)[1]) {
    Real v[N] = {};
#pragma unroll 1
    for (int k = 0; k < forward.table_count; k += RECORDED_ROWS)
      at.add_rows(rows + k, forward.table_count - k, v);
    if (job.sums) at.store_scratch(job.sums, token * job.stride, v);
#pragma unroll
    for (int i = 0; i < N; i++) sum[0] += v[i];
  });

  enum {
    residue,
    squares,
    plain,
    weighted,
    count
  };  // the residue is what rounding left in the mean
  Real means[count];
  row_means<Strip>(forward.hidden, lanes, means, [&](Strip at, Real(&sums)[count]) {
    auto y_grad = at.load_y_grad(job, token);
    Real deviation[N], scale[N];
    at.deviate(job, token, rows, mean[0], deviation);
    at.load_scale(forward, scale);
#pragma unroll
    for (int i = 0; i < N; i++) {
      Real g = y_grad.get(i) * scale[i];
      sums[residue] += deviation[i];
      sums[squares] = fma(deviation[i], deviation[i], sums[squares]);
      sums[plain] += g;
      sums[weighted] = fma(g, deviation[i], sums[weighted]);
    }
  });
  if (threadIdx.x & (lanes - 1)) return;

  Real variance = means[squares] - means[residue] * means[residue];
  Real factor = valid ? rsqrt((variance < 0 ? 0 : variance) + static_cast<Real>(forward.eps)) : NAN;
  record<Real> r{{},           mean[0],
                 factor,       -means[residue] * factor,
                 means[plain], (means[weighted] - means[residue] * means[plain]) * factor};
#pragma unroll
  for (int k = 0; k < RECORDED_ROWS; k++) r.rows[k] = k < forward.table_count ? rows[k] : nullptr;
  static_cast<record<Real> *>(job.records)[token] = r;
}

template <class Strip>
__device__ void clear_tables(const gradient_job &job, int64_t block, int64_t blocks) {
  const typename Strip::real zeros[Strip::N] = {};
  for (int k = 0; k < job.forward.table_count; k++) {
    auto *gradient = static_cast<typename Strip::element *>(job.table_grads[k]);
    int64_t size = gradient ? job.lookups[k].rows * job.forward.hidden : 0;
    for (int64_t i = (block * block_threads + threadIdx.x) * Strip::N; i < size;
         i += blocks * block_threads * Strip::N)
      Strip{i, size}.store(gradient, zeros);
  }
}

// The blocks after those that measure clear the tables' gradients. That saves a launch for each,
// and in a small call hides the wait for the tokens' rows.
template <class Strip>
__global__ void __launch_bounds__(block_threads, resident_blocks)
    measure_and_clear(const __grid_constant__ gradient_job job, ext_fault_sink sink, int lanes,
                      unsigned measuring) {
  if (blockIdx.x < measuring) {
    measure_token<Strip>(job, sink, lanes);
  } else {
    clear_tables<Strip>(job, blockIdx.x - measuring, gridDim.x - measuring);
  }
}

template <class Strip>
__device__ void sum_runs(const gradient_job &job, Strip at, int list, int64_t chunk, int64_t begin,
                         int64_t end) {
  using Real = typename Strip::real;
  constexpr int N = Strip::N;
  const uint64_t *keys = job.keys + list * job.forward.tokens;
  const auto *records = static_cast<const record<Real> *>(job.records);
  const target to = target_of(&job, list);
  Real scale[N], sum[N] = {};
  at.load_scale(job.forward, scale);

  uint64_t key = keys[begin];
  bool began_earlier = begin > 0 && same_run(&job, keys[begin - 1], key);
#pragma unroll 1
  for (int64_t entry = begin; entry < end; entry++) {
    uint64_t next = key_after(&job, keys, entry);
    int64_t token = token_of(&job, key);
    auto y_grad = at.load_y_grad(job, token);
    const record<Real> r = records[token];
    Real deviation[N];
    at.deviate(job, token, r.rows, r.mean, deviation);
#pragma unroll
    for (int i = 0; i < N; i++) {
      Real x = fma(deviation[i], r.factor, r.shift);
      sum[i] = fma(fma(-x, r.slope, y_grad.get(i) * scale[i] - r.offset), r.factor, sum[i]);
    }

    bool goes_on = same_run(&job, key, next);
    if (!goes_on || entry + 1 == end) {
      if (began_earlier || goes_on) {
        at.store_scratch(job.partials, partial_at(&job, list, chunk, began_earlier ? HEAD : TAIL),
                         sum);
      } else if (int64_t offset = offset_of(&job, to, key); offset >= 0) {
        at.store(static_cast<typename Strip::element *>(job.table_grads[to.table]) + offset, sum);
      }
      began_earlier = false;
#pragma unroll
      for (int i = 0; i < N; i++) sum[i] = 0;
    }
    key = next;
  }
}

template <class Strip>
__device__ void sum_affine(const gradient_job &job, Strip at, int64_t chunk, int64_t begin,
                           int64_t end) {
  using Real = typename Strip::real;
  constexpr int N = Strip::N;
  const auto *records = static_cast<const record<Real> *>(job.records);
  Real of_scale[N] = {}, of_bias[N] = {};
#pragma unroll 1
  for (int64_t token = begin; token < end; token++) {
    auto y_grad = at.load_y_grad(job, token);
    if (job.scale_grad) {
      const record<Real> r = records[token];
      Real deviation[N];
      at.deviate(job, token, r.rows, r.mean, deviation);
#pragma unroll
      for (int i = 0; i < N; i++)
        of_scale[i] = fma(y_grad.get(i), fma(deviation[i], r.factor, r.shift), of_scale[i]);
    }
#pragma unroll
    for (int i = 0; i < N; i++) of_bias[i] += y_grad.get(i);
  }
  at.store_scratch(job.partials, partial_at(&job, job.sorted_lists, chunk, OF_SCALE), of_scale);
  at.store_scratch(job.partials, partial_at(&job, job.sorted_lists, chunk, OF_BIAS), of_bias);
}

template <class Strip>
__global__ void __launch_bounds__(block_threads, resident_blocks)
    sum_chunks(const __grid_constant__ gradient_job job, int64_t strips) {
  int64_t thread = int64_t{blockIdx.x} * block_threads + threadIdx.x, chunk = thread / strips;
  if (chunk >= job.chunks) return;
  Strip at{(thread - chunk * strips) * Strip::N, job.forward.hidden};
  int64_t begin = chunk * job.chunk_length, end = chunk_end(&job, chunk);
  if (blockIdx.y < job.sorted_lists) {
    sum_runs(job, at, blockIdx.y, chunk, begin, end);
  } else {
    sum_affine(job, at, chunk, begin, end);
  }
}

// A warp for each join and each of its `tiles` of columns. Every column has `lanes` neighbouring
// lanes, which take the partial sums in turn. Batches add up in double, as they may be many.
template <class Real>
__global__ void __launch_bounds__(block_threads)
    join_partials(const __grid_constant__ gradient_job job, int64_t tiles, int lanes) {
  using pack = ext::pack<Real>;
  constexpr int N = sizeof(pack) / sizeof(Real);
  int64_t warp = (int64_t{blockIdx.x} * block_threads + threadIdx.x) / 32, number = warp / tiles;
  if (number >= join_count(&job)) return;
  const join j = join_at(&job, number);
  if (!j.to) return;
  int lane = threadIdx.x & (lanes - 1);
  int64_t column = ((warp - number * tiles) * 32 + threadIdx.x % 32) / lanes * N;

  double sums[N] = {};
  if (column < job.forward.hidden) {
    const Real *partials = static_cast<const Real *>(job.partials) + column;
    for (int64_t next = lane; next <= j.more;) {
      pack batch[join_batch] = {};
#pragma unroll
      for (int b = 0; b < join_batch; b++, next += lanes) {
        int64_t at = next == 0 ? j.first : j.second + 2 * (next - 1) * job.stride;
        if (next <= j.more) batch[b] = pack::load(partials + at);
      }
#pragma unroll
      for (int i = 0; i < N; i++) {
        Real sum = batch[0].get(i);
#pragma unroll
        for (int b = 1; b < join_batch; b++) sum += batch[b].get(i);
        sums[i] += sum;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < N; i++) {
    double sum = ext::lane_sum(sums[i], lanes);
    if (lane == 0 && column + i < job.forward.hidden) store_joined(&j, column + i, sum);
  }
}

int power_of_two_for(int64_t count, int most) {
  int power = 1;
  while (power < most && power < count) power *= 2;
  return power;
}

unsigned blocks_for(int64_t threads) { return ext_ceil_div(threads, block_threads); }

template <class Strip>
ext_status launch(ext_call *call, gradient_job &job) {
  using Real = typename Strip::real;
  const embedding_job &forward = job.forward;
  const auto stream = static_cast<cudaStream_t>(forward.stream);
  const int64_t strips = ext_ceil_div(forward.hidden, Strip::N);

  // The longest chunks that still fill the GPU leave the fewest partial sums.
  int64_t work = list_count(&job) * forward.tokens * strips;
  int64_t length = std::clamp<int64_t>(ext_ceil_div(work, filling_threads), min_chunk, MAX_CHUNK);
  size_t sort_bytes = 0;
  if (job.sorted_lists > 0) EXT_TRY(gradient_job_sort_gpu(&job, &sort_bytes));
  EXT_TRY(gradient_job_allocate(call, &job, length, sizeof(record<Real>), sort_bytes));

  if (needs_records(&job)) {
    ext_fault_sink sink;
    EXT_TRY(ext_fault_sink_open(call, describe_bad_id, &sink));
    int lanes = power_of_two_for(ext_max(ext_ceil_div(strips, lane_strips),
                                         ext_ceil_div(forward.table_count, RECORDED_ROWS)),
                                 32);
    int64_t most_rows = 0;
    for (int k = 0; k < forward.table_count; k++) {
      if (job.table_grads[k]) most_rows = ext_max(most_rows, job.lookups[k].rows);
    }
    unsigned measuring = blocks_for(forward.tokens * lanes);
    unsigned clearing = blocks_for(ext_ceil_div(most_rows * strips, clear_strips));
    measure_and_clear<Strip>
        <<<measuring + clearing, block_threads, 0, stream>>>(job, sink, lanes, measuring);
  }
  if (job.sorted_lists > 0) EXT_TRY(gradient_job_sort_gpu(&job, &sort_bytes));
  dim3 grid(blocks_for(job.chunks * strips), list_count(&job));
  sum_chunks<Strip><<<grid, block_threads, 0, stream>>>(job, strips);

  int64_t packs = ext_ceil_div(forward.hidden * sizeof(Real), sizeof(ext::pack<Real>));
  int tile_packs = power_of_two_for(packs, join_packs);
  int64_t tiles = ext_ceil_div(packs, tile_packs);
  join_partials<Real><<<blocks_for(join_count(&job) * tiles * 32), block_threads, 0, stream>>>(
      job, tiles, 32 / tile_packs);
  return EXT_OK;
}

template <class T>
bool is_packed(const gradient_job &job) {
  using pack = ext::pack<T>;
  bool packed = job.forward.hidden * sizeof(T) % sizeof(pack) == 0 &&
                pack::is_aligned(job.y_grad) && pack::is_aligned(job.forward.scale);
  for (int k = 0; k < job.forward.table_count; k++)
    packed &= pack::is_aligned(job.lookups[k].table) && pack::is_aligned(job.table_grads[k]);
  return packed;
}

void clear_all(const gradient_job &job) {
  const embedding_job &forward = job.forward;
  auto clear = [&](void *gradient, int64_t rows, ext_dtype dtype) {
    if (!gradient || rows == 0) return;
    cudaMemsetAsync(gradient, 0, rows * forward.hidden * ext_dtype_size(dtype),
                    static_cast<cudaStream_t>(forward.stream));
  };
  for (int k = 0; k < forward.table_count; k++)
    clear(job.table_grads[k], job.lookups[k].rows, forward.dtype);
  clear(job.scale_grad, 1, forward.scale_dtype);
  clear(job.bias_grad, 1, forward.bias_dtype);
}

}  // namespace

ext_status emb_layernorm_grad_gpu(ext_call *call, gradient_job *job) {
  if (job->forward.tokens == 0) {
    clear_all(*job);
    return EXT_OK;
  }
  return ext::with_float_type(job->forward.dtype, [&](auto zero) {
    using T = decltype(zero);
    return is_packed<T>(*job) ? launch<strip<T, true>>(call, *job)
                              : launch<strip<T, false>>(call, *job);
  });
}
