// Reduces the sequences of a step, for a pool and for the winners of a max or min's gradient.
#pragma once

#include "walk.cuh"

constexpr int bundle_pieces = 8;  // about the root of the most groups

// The Reducer has:
//
//   me                          the thread's lane
//   total                       the state of a thread's columns
//   start(row)                  a total of no rows, for a sequence that starts there
//   add_rows(total, step, piece)
//   add(total, later)
//   leave_partial(total, step, i, goes_on)
//   finish(total, step, i)      for sequence `i` of the window, all of which was in this block
template <class Walk, class Reducer>
__device__ void reduce_step(const Walk &w, const step &now, const Reducer &r) {
  using accumulator = typename Reducer::accumulator;
  const planned_slot &s = w.s;
  // One for each thread's piece, and then two rows of carries.
  accumulator *totals = shared_at<accumulator>(w.l.totals_at);
  int group = r.lane.group, across = threadIdx.x - group * s.lanes;
  auto add_pieces = [&](accumulator &sum, span groups, int gap) {
#pragma unroll 2
    for (int g = groups.begin; g < groups.end; g += gap) r.add(sum, totals[g * s.lanes + across]);
  };

  int bundle = s.groups > 2 * bundle_pieces ? bundle_pieces : 1;
  if (now.is_cut) {
    int i;
    span piece = now.piece_at_cut(s, group, i);
    accumulator sum = r.start(0);
    if (r.lane.is_active()) r.add_rows(sum, now, piece);
    totals[threadIdx.x] = sum;
    __syncthreads();
    if (bundle > 1) {  // many pieces are added in two rounds
      span groups = now.groups_in(s, now.rows_of(i));
      if (r.lane.is_active() && ((group - groups.begin) & (bundle - 1)) == 0 &&
          group + 1 < groups.end) {
        add_pieces(sum, {group + 1, min(group + bundle, groups.end)}, 1);
        totals[threadIdx.x] = sum;
      }
      __syncthreads();
    }
  }
  if (!r.lane.is_active()) return;

  accumulator *carries = totals + block_threads + across;
#pragma unroll 1
  for (int i = now.first + group; i < now.end; i += s.groups) {
    int begin = bound(i);
    accumulator sum = r.start(max(begin, 0));
    span others, piece = now.first_piece(s, i, others);
    r.add_rows(sum, now, piece);
    if (now.is_cut) add_pieces(sum, others, bundle);
    if (now.is_carried(begin)) {  // last, so that a long sum is rounded only once for each tile
      accumulator later = sum;
      sum = carries[now.turn * s.lanes];
      r.add(sum, later);
    }
    bool goes_on = i == now.done;
    if (!goes_on && begin >= 0) {
      r.finish(sum, now, i);
    } else if (goes_on && now.rows.end < w.rows) {
      carries[(now.turn ^ 1) * s.lanes] = sum;
    } else if (s.partitions > 1) {
      r.leave_partial(sum, now, i, goes_on);
    }
  }
}
