// The gradient's sums. A block takes one chunk of a list down one tile of columns, so one kernel
// serves any width. It cuts the chunk into slices, each for a few lanes, and adds up the runs that
// cross slices in shared memory. That leaves few partial sums, and still fills the GPU.
#include <cuda_pipeline_primitives.h>

#include "entry.cuh"

namespace embedding {
namespace {

constexpr int block_threads = 256;
constexpr int resident_blocks = 2;  // on a multiprocessor; with more, the dense sums spill
constexpr int min_waves = 2;        // so that blocks of quicker lists leave no multiprocessor idle
constexpr int min_slice = 4;        // tokens; shorter slices only move the work to the block's end
constexpr int ring_tokens =
    4;  // enough in flight for memory's rate, with room left for the L1 cache

// Only aligned packs can be copied ahead.
template <class Strip, class Row>
constexpr bool has_ring = Strip::packs == 1 && std::is_same_v<Row, typename Strip::element>;

// What a block's threads show each other.
template <class Strip>
struct exchange {
  using Real = typename Strip::real;
  entry<typename Strip::element> entries[block_threads];
  Real sums[Strip::N][block_threads];
  bool goes_through[block_threads];  // the slice is the middle of one run

  __device__ void put(const Real (&sum)[Strip::N]) {
#pragma unroll
    for (int i = 0; i < Strip::N; i++) sums[i][threadIdx.x] = sum[i];
  }

  // Adds the sums of the slices from that of `thread` on. Gives whether the run ends among them.
  __device__ bool add_from(int thread, int lanes, Real (&sum)[Strip::N]) const {
    for (; thread < block_threads; thread += lanes) {
#pragma unroll
      for (int i = 0; i < Strip::N; i++) sum[i] += sums[i][thread];
      if (!goes_through[thread]) return true;
    }
    return false;
  }
};

// One thread's columns of a slice. If Dense, it makes the dense sums too.
template <class Strip, class Row, bool Dense>
struct slice {
  using T = typename Strip::element;
  using Real = typename Strip::real;
  static constexpr int N = Strip::N;

  const gradient_job &job;
  exchange<Strip> &shared;
  const Strip at;
  const token_list list;
  const int64_t chunk;
  const int lanes, rows;
  Real scale[N], run[N], dense[DENSE_SUMS][N];
  bool in_head, is_open;  // the run began before the slice, and it goes on after this token

  template <class U>
  __device__ void load_scale(const U *array) {
    auto loaded = at.template load<U>(array + at.tile_start);
#pragma unroll
    for (int i = 0; i < N; i++) scale[i] = loaded[i];
  }

  __device__ void store_run(int64_t offset) const {
    if (offset >= 0)
      at.store(static_cast<T *>(job.table_grads[list.table]) + offset + at.tile_start, run);
  }

  __device__ void store_partial(int64_t offset, const Real (&sum)[N]) const {
    Real *row = static_cast<Real *>(job.partials) + offset;
    at.store(row + at.tile_start, sum);
    // The last step reads whole packs, and compute-sanitizer would find their ends unwritten.
    if (Strip::packs > 1 && at.tile_start == 0 && (threadIdx.x & (lanes - 1)) == 0) {
#pragma unroll 1
      for (int64_t c = job.forward.hidden; c % (sizeof(ext::pack<Real>) / sizeof(Real)); c++)
        row[c] = 0;
    }
  }

  __device__ void add_token(const entry<T> &e, const fetched_token<Strip, Row> &token,
                            const Real (&v)[N]) {
    const record<Real> r = e.measured;
#pragma unroll
    for (int i = 0; i < N; i++) {
      Real deviation = v[i] - r.taken;
      Real term = fma(deviation, r.slope, fma(token.y_grad[i], scale[i], r.offset));
      run[i] = fma(term, r.normalised.factor, run[i]);
      if (!Dense) continue;
      dense[OF_SCALE][i] = fma(token.y_grad[i], r.normalised(deviation), dense[OF_SCALE][i]);
      dense[OF_BIAS][i] += token.y_grad[i];
#pragma unroll
      for (int row = 0; row < SMALL_ROWS; row++) {
        Real &sum = dense[OF_SMALL + row][i];
        if (e.small_rows >> row & 1) sum = fma(term, r.normalised.factor, sum);
      }
    }
    is_open = e.run_offset == goes_on;
    if (is_open) return;
    if (in_head) {
      shared.put(run);
    } else {
      store_run(e.run_offset);
    }
    in_head = false;
#pragma unroll
    for (int i = 0; i < N; i++) run[i] = 0;
  }

  // Two tokens are fetched before either is waited for.
  __device__ void add_in_pairs(const entry<T> *entries, int count) {
#pragma unroll 1
    for (int n = 0; n < count; n += 2) {
      fetched_token<Strip, Row> first, second;
      first.fetch(at, entries[n], rows);
      second.fetch(at, entries[min(n + 1, count - 1)], rows);
      Real v[N];
      first.add_up(rows, v);
      add_token(entries[n], first, v);
      if (n + 1 == count) break;
      second.add_up(rows, v);
      add_token(entries[n + 1], second, v);
    }
  }

  // y_grad and the first table come from memory, so they are copied to a ring some tokens ahead.
  __device__ void add_from_ring(const entry<T> *entries, int count) {
    extern __shared__ uint4 rings[];
    auto place = [](unsigned n) {
      return reinterpret_cast<ext::pack<T> *>(rings) + n % ring_tokens * 2 * block_threads +
             threadIdx.x;
    };
    auto request = [&](int n) {
      if (n < count) {
        __pipeline_memcpy_async(place(n), static_cast<const T *>(entries[n].y_grad) + at.offsets[0],
                                16);
        __pipeline_memcpy_async(place(n) + block_threads,
                                static_cast<const T *>(entries[n].rows[0]) + at.offsets[0], 16);
      }
      __pipeline_commit();
    };
#pragma unroll 1
    for (int n = 0; n < ring_tokens - 1; n++) request(n);
    fetched_token<Strip, Row> token;
    auto fetch_others = [&](int n) {
#pragma unroll
      for (int k = 1; k < RECORDED_ROWS; k++) {
        if (k < rows) token.rows[k] = at.template load<T>(entries[n].rows[k]);
      }
    };
    if (count > 0) fetch_others(0);
#pragma unroll 1
    for (int n = 0; n < count; n++) {
      request(n + ring_tokens - 1);
      __pipeline_wait_prior(ring_tokens - 1);
      token.y_grad.parts[0] = *place(n);
      token.rows[0].parts[0] = place(n)[block_threads];
      Real v[N];
      token.add_up(rows, v);
      fetch_others(min(n + 1, count - 1));
      add_token(entries[n], token, v);
    }
  }

  __device__ void add_tokens(const entry<T> *entries, int count) {
    if constexpr (has_ring<Strip, Row>) {
      add_from_ring(entries, count);
    } else {
      add_in_pairs(entries, count);
    }
  }

  // A run that crosses slices is finished by the one in which it begins.
  __device__ void join_runs(bool began_earlier, int64_t last) {
    if (in_head) shared.put(run);
    shared.goes_through[threadIdx.x] = in_head;
    __syncthreads();
    if (is_open && !in_head) {
      if (shared.add_from(threadIdx.x + lanes, lanes, run)) {
        store_run(offset_of(&job, list.table, list.keys[last]));
      } else {
        store_partial(partial_at(&job, list.number, chunk, TAIL), run);
      }
    }
    if (began_earlier && threadIdx.x < lanes) {
      Real head[N] = {};
      shared.add_from(threadIdx.x, lanes, head);
      store_partial(partial_at(&job, list.number, chunk, HEAD), head);
    }
  }

  __device__ void join_dense() {
#pragma unroll
    for (int s = 0; s < DENSE_SUMS; s++) {
      if (s == dense_count(&job)) break;
      __syncthreads();
      shared.put(dense[s]);
      shared.goes_through[threadIdx.x] = true;
      __syncthreads();
      if (threadIdx.x >= lanes) continue;
      shared.add_from(threadIdx.x + lanes, lanes, dense[s]);
      store_partial(dense_at(&job, chunk, s), dense[s]);
    }
  }

  __device__ void sum(int slice_length) {
    const int lane = threadIdx.x & (lanes - 1);
    const int64_t begin = chunk * job.chunk_length + threadIdx.x / lanes * slice_length;
    const int length = ext_max(ext_min(slice_length, job.forward.tokens - begin), 0);
    const bool began_earlier = list.keys && begin > 0 && length > 0 &&
                               same_run(&job, list.keys[begin - 1], list.keys[begin]);
    if (job.forward.scale_dtype == EXT_FLOAT32) {
      load_scale(static_cast<const float *>(job.forward.scale));
    } else {
      load_scale(static_cast<const T *>(job.forward.scale));
    }
    in_head = began_earlier;
#pragma unroll 1
    for (int done = 0; done < slice_length; done += lanes) {
      // Each lane looks up one of the next tokens, so that their latencies overlap.
      __syncwarp();
      if (done + lane < length)
        shared.entries[threadIdx.x] = entry<T>::at(job, list, begin + done + lane, at.tile_start);
      __syncwarp();
      add_tokens(&shared.entries[threadIdx.x - lane], min(lanes, length - done));
    }
    if (list.keys) join_runs(began_earlier, begin + length - 1);
    if (Dense) join_dense();
  }
};

// The last list makes the dense sums. Blocks of one tile are neighbours, and share the L2 cache.
template <class Strip, class Row>
__global__ void __launch_bounds__(block_threads, resident_blocks)
    sum_chunks(int lanes, int slice_length, const __grid_constant__ gradient_job job) {
  __shared__ exchange<Strip> shared;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const unsigned lists = max(job.sorted_lists, 1), chunks = job.chunks,
                 chunk = blockIdx.x / lists % chunks;
  token_list list{nullptr, static_cast<int>(blockIdx.x % lists)};
  if (job.sorted_lists > 0) {
    list.keys = job.keys + list.number * job.forward.tokens;
    list.table = table_of(&job, list.number);
  }
  const Strip at(blockIdx.x / lists / chunks, lanes, threadIdx.x & (lanes - 1), job.forward.hidden);
  const int rows = needs_records(&job) && !job.sums ? job.forward.table_count : 1;
  if (list.number == lists - 1 && has_dense_sums(&job)) {
    slice<Strip, Row, true>{job, shared, at, list, chunk, lanes, rows}.sum(slice_length);
  } else {
    slice<Strip, Row, false>{job, shared, at, list, chunk, lanes, rows}.sum(slice_length);
  }
}

struct tiling {
  void (*kernel)(int, int, gradient_job);
  int lanes, slices;
  int64_t chunk_blocks;
  int ring_bytes;
};

// A tile takes a warp, or half of one if that would leave over an eighth of the lanes idle.
template <class Strip, class Row>
tiling tiling_for(const gradient_job &job) {
  const int64_t strips = ext_ceil_div(job.forward.hidden, Strip::N);
  int lanes = power_of_two_for(strips, 32);
  if (lanes == 32 && ext_ceil_div(strips, lanes) * lanes * 7 > strips * 8) lanes /= 2;
  return {sum_chunks<Strip, Row>, lanes, block_threads / lanes,
          ext_ceil_div(strips, lanes) * std::max(job.sorted_lists, 1),
          has_ring<Strip, Row> ? ring_tokens * 2 * block_threads * int{sizeof(uint4)} : 0};
}

template <class Strip>
tiling tiling_for(const gradient_job &job) {
  return job.sums ? tiling_for<Strip, typename Strip::real>(job)
                  : tiling_for<Strip, typename Strip::element>(job);
}

tiling tiling_of(const gradient_job &job) {
  tiling result{};
  (void)ext::with_float_type(job.forward.dtype, [&](auto zero) {
    using T = decltype(zero);
    bool packed = is_packed<T>(job.forward, job.lookups, {job.y_grad, job.forward.scale});
    for (int k = 0; k < job.forward.table_count; k++)
      packed &= ext::pack<T>::is_aligned(job.table_grads[k]);
    result = packed ? tiling_for<strip<T, true>>(job) : tiling_for<strip<T, false>>(job);
    return EXT_OK;
  });
  return result;
}

}  // namespace

// The longest slices that fill the GPU, in whole waves, leave the fewest partial sums.
int64_t chunk_length_for(const gradient_job &job, const gpu_traits &gpu) {
  const tiling t = tiling_of(job);
  const int64_t wave = gpu.processors * resident_blocks;
  const int64_t fewest = ext_ceil_div(job.forward.tokens, t.slices * MAX_CHUNK) * t.chunk_blocks;
  const int64_t chunks = ext_max(ext_ceil_div(fewest, wave), min_waves) * wave / t.chunk_blocks;
  return t.slices * ext_max(ext_ceil_div(job.forward.tokens, chunks * t.slices), min_slice);
}

ext_status sum_lists(const gradient_job &job) {
  const tiling t = tiling_of(job);
  if (t.ring_bytes > 0)
    cudaFuncSetAttribute(t.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, t.ring_bytes);
  const launch_shape shape{dim3(job.chunks * t.chunk_blocks), block_threads, size_t(t.ring_bytes),
                           job.forward.stream};
  return launch_kernel(needs_records(&job), t.kernel, shape, t.lanes,
                       int(job.chunk_length / t.slices), job);
}

}  // namespace embedding
