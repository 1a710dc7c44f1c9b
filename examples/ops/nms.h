/* The order of boxes and the test for overlap, which both kernels share so that they keep the same
 * boxes. A box is (left, top, right, bottom). */
#pragma once

#include <ext_tensor/numeric.h>
#include <math.h>

typedef struct candidate {
  float score;
  int64_t index;
} candidate;

/* A NaN would leave the order undefined, so it goes last. */
EXT_INLINE candidate candidate_at(const float *scores, int64_t index) {
  candidate c = {isnan(scores[index]) ? -INFINITY : scores[index], index};
  return c;
}

EXT_INLINE bool goes_before(candidate a, candidate b) {
  return a.score > b.score || (a.score == b.score && a.index < b.index);
}

/* Whether the area of their intersection, over that of their union, exceeds the threshold. */
EXT_INLINE bool overlaps(const float *a, const float *b, float threshold) {
  float width = fminf(a[2], b[2]) - fmaxf(a[0], b[0]),
        height = fminf(a[3], b[3]) - fmaxf(a[1], b[1]);
  float both = fmaxf(width, 0) * fmaxf(height, 0);
  float either = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - both;
  return both / either > threshold;
}
