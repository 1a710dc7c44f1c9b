// How the gradient's sums find and read a token of a list.
#pragma once

#include "steps.cuh"
#include "strip.cuh"

namespace embedding {

constexpr int64_t goes_on = -2;

// The keys of a list, which are NULL if the tokens are taken in order, and whose table they pick
// from.
struct token_list {
  const uint64_t *keys;
  int number, table;
};

// All that is known of a token in a list. Its rows are given from a tile's start.
template <class T>
struct alignas(16) entry {
  using Real = ext::computing<T>;
  const void *y_grad, *rows[RECORDED_ROWS];
  int64_t run_offset;  // from offset_of if the token ends its run, or else goes_on
  record<Real> measured;
  int small_rows;  // a bit for the one that it picks

  // A bad id gets a row that is safe to read; its token's factor is NaN.
  __device__ static entry at(const gradient_job &job, token_list list, int64_t place,
                             int64_t tile_start) {
    const embedding_job &forward = job.forward;
    entry e{};
    int64_t token = place;
    e.run_offset = goes_on;
    if (list.keys) {
      uint64_t key = list.keys[place];
      token = token_of(&job, key);
      if (!same_run(&job, key, key_after(&job, list.keys, place)))
        e.run_offset = offset_of(&job, list.table, key);
    }
    e.y_grad = static_cast<const T *>(job.y_grad) + token * forward.hidden + tile_start;
    e.rows[0] = e.y_grad;
    if (!needs_records(&job)) return e;

    e.measured = static_cast<const record<Real> *>(job.records)[token];
    const int64_t batch = token / forward.positions, position = token - batch * forward.positions;
    int64_t small_id = -1;
    if (job.small_table >= 0) small_id = id_at(&job.lookups[job.small_table], batch, position);
    if (job.sums) {
      e.rows[0] = static_cast<const Real *>(job.sums) + token * job.stride + tile_start;
      e.measured.taken = 0;  // it is off already
    } else {
      int64_t ids[RECORDED_ROWS];
#pragma unroll
      for (int k = 0; k < RECORDED_ROWS; k++)
        ids[k] = k < forward.table_count ? id_at(&job.lookups[k], batch, position) : -1;
#pragma unroll
      for (int k = 0; k < RECORDED_ROWS; k++) {
        const lookup &from = job.lookups[k];
        e.rows[k] = is_row(&from, ids[k])
                        ? static_cast<const T *>(from.table) + ids[k] * from.row_stride + tile_start
                        : e.y_grad;
      }
    }
    e.small_rows = small_id >= 0 && small_id < SMALL_ROWS ? 1 << small_id : 0;
    return e;
  }
};

// A thread's columns of a token, which nothing waits for until they are used. Row is the type of
// the tables, or else of the job's `sums`.
template <class Strip, class Row>
struct fetched_token {
  using T = typename Strip::element;
  static constexpr int max_rows = std::is_same_v<Row, T> ? RECORDED_ROWS : 1;
  typename Strip::template loaded<T> y_grad;
  typename Strip::template loaded<Row> rows[max_rows];

  __device__ void fetch(const Strip &at, const entry<T> &e, int count) {
    y_grad = at.template load<T>(e.y_grad);
#pragma unroll
    for (int k = 0; k < max_rows; k++) {
      if (k == 0 || k < count) rows[k] = at.template load<Row>(e.rows[k]);
    }
  }

  __device__ void add_up(int count, typename Strip::real (&sums)[Strip::N]) const {
#pragma unroll
    for (int k = 0; k < max_rows; k++) {
      if (k > 0 && k >= count) break;
#pragma unroll
      for (int i = 0; i < Strip::N; i++) sums[i] = k == 0 ? rows[k][i] : sums[i] + rows[k][i];
    }
  }
};

}  // namespace embedding
