// Reduces the sequences of one iteration of tile_loop.cuh, which explains shares and pieces. The
// pools use it for their results, and the gradients of max and min to find the argmax.
#pragma once

#include "tile_loop.cuh"

// With many groups, a sequence's pieces are first added in bundles of this many, and then the
// bundles are added. It is near the square root of the most groups, which keeps both stages short.
constexpr int bundle_pieces = 8;

// The whole block calls this. A sequence that goes on into the next iteration leaves a *carry* in
// shared memory, and one that crosses partitions leaves a partial result. The Reducer has:
//
//   lane                            the calling thread, as a group_lane
//   accumulator                     the type that holds a lane's columns as they are reduced
//   start(row)                      an empty accumulator, for a sequence that starts at `row`
//   add_rows(sum, cursor, piece)    adds some rows of the tile
//   add(sum, later)                 adds an accumulator of later rows
//   finish(sum, cursor, i)          stores the window's sequence `i`, which lay all in this block
//   leave_partial(sum, cursor, i, goes_on)   stores its partial result, if it did not
template <class Loop, class Reducer>
__device__ void reduce_sequences(const Loop &loop, const tile_cursor &cursor,
                                 const Reducer &reducer) {
  using accumulator = typename Reducer::accumulator;
  const planned_slot &slot = loop.slot;
  // An accumulator for each thread's piece, and then two rows of carries. An iteration reads one of
  // those rows and writes the other.
  accumulator *accumulators = shared_at<accumulator>(loop.params.accumulators_at);
  int group = reducer.lane.group, lane_index = threadIdx.x - group * slot.lanes;
  auto add_pieces = [&](accumulator &sum, index_range groups, int gap) {
#pragma unroll 2
    for (int g = groups.begin; g < groups.end; g += gap)
      reducer.add(sum, accumulators[g * slot.lanes + lane_index]);
  };

  int bundle = slot.groups > 2 * bundle_pieces ? bundle_pieces : 1;
  // Each group reduces the piece at the start of its share.
  if (cursor.is_split) {
    int i;
    index_range piece = cursor.piece_at_share(slot, group, i);
    accumulator sum = reducer.start(0);
    if (reducer.lane.is_active()) reducer.add_rows(sum, cursor, piece);
    accumulators[threadIdx.x] = sum;
    __syncthreads();
    if (bundle > 1) {  // the first group of each bundle adds up the bundle
      index_range groups = cursor.groups_in(slot, cursor.rows_of(i));
      if (reducer.lane.is_active() && ((group - groups.begin) & (bundle - 1)) == 0 &&
          group + 1 < groups.end) {
        add_pieces(sum, {group + 1, min(group + bundle, groups.end)}, 1);
        accumulators[threadIdx.x] = sum;
      }
      __syncthreads();
    }
  }
  if (!reducer.lane.is_active()) return;

  // Each group takes whole sequences: their first piece, the other groups' pieces, and the carry.
  accumulator *carries = accumulators + block_threads + lane_index;
#pragma unroll 1
  for (int i = cursor.first + group; i < cursor.end; i += slot.groups) {
    int begin = window_offset(i);
    accumulator sum = reducer.start(max(begin, 0));
    index_range others, piece = cursor.first_piece(slot, i, others);
    reducer.add_rows(sum, cursor, piece);
    if (cursor.is_split) add_pieces(sum, others, bundle);
    if (cursor.is_carried(begin)) {  // last, so that a long sum is rounded once for each tile
      accumulator later = sum;
      sum = carries[cursor.parity * slot.lanes];
      reducer.add(sum, later);
    }
    bool goes_on = i == cursor.done;
    if (!goes_on && begin >= 0) {
      reducer.finish(sum, cursor, i);
    } else if (goes_on && cursor.rows.end < loop.rows) {
      carries[(cursor.parity ^ 1) * slot.lanes] = sum;
    } else if (slot.partitions > 1) {
      reducer.leave_partial(sum, cursor, i, goes_on);
    }
  }
}
