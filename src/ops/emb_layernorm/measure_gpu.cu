// The gradient's first step, which gives each token its record.
#include "steps.cuh"
#include "token_launch.cuh"

namespace embedding {
namespace {

struct measure {
  static constexpr bool reads_row = true;
  embedding_job forward;
  const void *y_grad;
  void *records, *sums;
  int64_t stride;
  lookup lookups[MAX_TABLES];

  template <class T>
  __host__ __device__ const T *row_of(int64_t token) const {
    return static_cast<const T *>(y_grad) + token * forward.hidden;
  }

  template <class Row>
  __device__ void operator()(const Row &row, const typename Row::fetched &given,
                             typename Row::sum inverse_width, int64_t token, bool valid) const {
    using Real = typename Row::real;
    using Sum = typename Row::sum;
    constexpr int N = Row::width;
    if (sums) {
      row.each([&](typename Row::place at, const Real(&deviations)[N]) {
        if (at.own)
          ext::pack<Real, N>::from(deviations)
              .store(at.in(static_cast<Real *>(sums) + token * stride));
      });
    }

    enum { residue, square, plain, weighted, count };
    Sum means[count] = {};
    row.each([&](typename Row::place at, const Real(&deviations)[N]) {
      const auto scale = row.affine_at(at).scale;
#pragma unroll
      for (int i = 0; i < N; i++) {
        Sum g = given[at].get(i) * scale.get(i), deviation = deviations[i];
        if (!at.own) continue;
        means[residue] += deviation;
        means[square] = fma(deviation, deviation, means[square]);
        means[plain] += g;
        means[weighted] = fma(g, deviation, means[weighted]);
      }
    });
    row.group.sum(means);
    if (row.group.lane != 0) return;

    for (Sum &mean : means) mean *= inverse_width;
    const auto n = normaliser<Real>::of(means[residue], means[square], forward.eps, valid);
    Real slope = (means[residue] * means[plain] - means[weighted]) * n.factor;
    Real offset = fma(n.shift, slope, static_cast<Real>(-means[plain]));
    slope *= n.factor;
    static_cast<record<Real> *>(records)[token] = {row.mean, n, slope, offset};
  }
};

}  // namespace

ext_status measure_tokens(ext_call *call, const gradient_job &job) {
  measure task{job.forward, job.y_grad, job.records, job.sums, job.stride};
  task.forward.bias = job.forward.scale;  // it is loaded beside scale, and not used
  task.forward.bias_dtype = job.forward.scale_dtype;
  std::copy_n(job.lookups, job.forward.table_count, task.lookups);
  return ext::with_float_type(job.forward.dtype,
                              [&](auto zero) { return launch_tokens<decltype(zero)>(call, task); });
}

}  // namespace embedding
