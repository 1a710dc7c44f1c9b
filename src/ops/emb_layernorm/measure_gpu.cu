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
  __device__ void operator()(Row &row, const typename Row::fetched &fetched,
                             typename Row::sum inverse_width, int64_t token, bool valid) const {
    using Real = typename Row::real;
    using Sum = typename Row::sum;
    enum { plain = of_squares + 1, weighted, count };
    Sum means[count];
    const auto &given = row.in_place(fetched);
    const Real taken =
        take_means(row, inverse_width, means, [&](auto at, const auto &values, auto &totals) {
          const auto scale = row.affine_at(at).scale;
#pragma unroll
          for (int i = 0; i < sizeof values / sizeof(Real); i++) {
            const Sum g = given[at].get(i) * scale.get(i);
            totals[plain] += g;
            totals[weighted] = fma(g, Sum{values[i]}, totals[weighted]);
          }
        });
    if (sums) {
      row.each([&](auto at, const auto &values) {
        using pack = ext::pack<Real, sizeof values / sizeof(Real)>;
        if (at.own) pack::from(values).store(at.in(static_cast<Real *>(sums) + token * stride));
      });
    }
    if (row.group.lane != 0) return;

    const auto n = normaliser<Real>::of(means[of_values], means[of_squares], forward.eps, valid);
    Real slope = (means[of_values] * means[plain] - means[weighted]) * n.factor;
    Real offset = fma(n.shift, slope, static_cast<Real>(-means[plain]));
    slope *= n.factor;
    static_cast<record<Real> *>(records)[token] = {taken, n, slope, offset};
  }
};

}  // namespace

ext_status measure_tokens(ext_call *call, const gradient_job &job) {
  measure task{job.forward, job.y_grad, job.records, job.sums, job.stride};
  task.forward.bias = job.forward.scale;  // it is loaded beside scale, and not used
  task.forward.bias_dtype = job.forward.scale_dtype;
  std::copy_n(job.lookups, job.forward.table_count, task.lookups);
  return ext::with_float_type(job.forward.dtype, [&](auto zero) {
    return launch_tokens<decltype(zero)>(call, task, job.sorted_lists > 0);
  });
}

}  // namespace embedding
