// Normalises and stores the rows that token_gpu.cuh adds up, or does it all for a few tokens.
#include "token_launch.cuh"

namespace embedding {
namespace {

struct normalise {
  static constexpr bool reads_row = false;
  embedding_job forward;
  lookup lookups[MAX_TABLES];

  template <class T>
  __host__ __device__ T *row_of(int64_t token) const {
    return static_cast<T *>(forward.out) + token * forward.hidden;
  }

  template <class Row, class Sum = typename Row::sum>
  __device__ void operator()(Row &row, const typename Row::fetched &,
                             typename Row::sum inverse_width, int64_t token, bool valid) const {
    using T = typename Row::element;
    using Real = typename Row::real;
    Sum means[2];
    take_means(row, inverse_width, means, [](auto, const auto &, auto &) {});
    const auto normalised =
        normaliser<Real>::of(means[of_values], means[of_squares], forward.eps, valid);

    T *out = row_of<T>(token);
    asm("" : "+l"(out));  // or it is worked out again for each pack
    row.store(out, [&](auto at, const auto &values) {
      constexpr int N = sizeof values / sizeof(Real);
      const auto &of = row.affine_at(at);
      const auto scale = of.scale, bias = of.bias;
      Real y[N];
#pragma unroll
      for (int i = 0; i < N; i++) y[i] = fma(normalised(values[i]), scale.get(i), bias.get(i));
      return ext::pack<T, N>::from(y);
    });
  }
};

// A sentence or two waits only on latency, of its instructions too. So it has a short kernel, with
// a block for each token and a pack for each thread, and all the loads of a step made together.
constexpr int few_tables = 4, few_lanes = 512;  // as many as its registers hold
constexpr int few_threads = 1 << 17;            // about what a large GPU runs at once

template <class T>
__global__ void __launch_bounds__(few_lanes)
    normalise_few(double inverse_width, const __grid_constant__ ext_fault_sink sink,
                  const __grid_constant__ normalise task) {
  using Real = ext::computing<T>;
  using pack = ext::pack<T>;
  constexpr int N = sizeof(pack) / sizeof(T);
  const embedding_job &job = task.forward;
  const uint32_t hidden = job.hidden, column = min(threadIdx.x * N, hidden - N);
  const bool own = threadIdx.x * N < hidden;
  int64_t ids[few_tables];
#pragma unroll
  for (int k = 0; k < few_tables; k++) {
    if (k < job.table_count) ids[k] = id_at(&task.lookups[k], blockIdx.y, blockIdx.x);
  }
  const pack scale = pack::load(static_cast<const T *>(job.scale) + column);
  const pack bias = pack::load(static_cast<const T *>(job.bias) + column);
  pack rows[few_tables] = {};
  int bad_table = -1;
#pragma unroll
  for (int k = 0; k < few_tables; k++) {
    const lookup &from = task.lookups[k];
    if (k >= job.table_count) break;
    if (is_row(&from, ids[k])) {
      rows[k] = pack::load(static_cast<const T *>(from.table) + ids[k] * from.row_stride + column);
    } else if (bad_table < 0) {
      bad_table = k;
    }
  }

  token_group group{blockDim.x, 0, threadIdx.x};
  Real values[N], total[1] = {}, sums[2] = {};
#pragma unroll
  for (int i = 0; i < N; i++) {
    values[i] = rows[0].get(i);
#pragma unroll
    for (int k = 1; k < few_tables; k++) values[i] += rows[k].get(i);
    if (own) total[0] += values[i];
  }
  group.sum(total);
  const Real inverse = inverse_width;
#pragma unroll
  for (Real &value : values) {
    value -= total[0] * inverse;
    if (own) sums[0] += value, sums[1] = fma(value, value, sums[1]);
  }
  group.sum(sums);
  const auto normalised =
      normaliser<Real>::of(sums[0] * inverse, sums[1] * inverse, job.eps, bad_table < 0);
#pragma unroll
  for (int i = 0; i < N; i++) values[i] = fma(normalised(values[i]), scale.get(i), bias.get(i));
  const int64_t token = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  if (own) pack::from(values).store_streaming(task.row_of<T>(token) + column);
  if (bad_table >= 0) report(sink, task.lookups, bad_table, token, job.positions);
}

template <class T>
ext_status launch(ext_call *call, const normalise &task) {
  const embedding_job &job = task.forward;
  const int64_t lanes = ext_ceil_div(job.hidden * sizeof(T), 32 * sizeof(ext::pack<T>)) * 32;
  bool is_few = job.tokens * lanes <= few_threads && lanes <= few_lanes &&
                job.table_count <= few_tables && job.scale_dtype == job.dtype &&
                job.bias_dtype == job.dtype &&
                is_packed<T>(job, task.lookups, {job.out, job.scale, job.bias});
  if (!is_few) return launch_tokens<T>(call, task);
  ext_fault_sink sink;
  EXT_TRY(ext_fault_sink_open(call, describe_bad_id, &sink));
  normalise_few<T><<<dim3(job.positions, job.tokens / job.positions), lanes, 0,
                     static_cast<cudaStream_t>(job.stream)>>>(1.0 / job.hidden, sink, task);
  return EXT_OK;
}

}  // namespace
}  // namespace embedding

ext_status emb_layernorm_gpu(ext_call *call, const embedding_job *job, const lookup *lookups) {
  embedding::normalise task{*job};
  std::copy_n(lookups, job->table_count, task.lookups);
  return ext::with_float_type(
      job->dtype, [&](auto zero) { return embedding::launch<decltype(zero)>(call, task); });
}
