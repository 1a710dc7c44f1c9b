/* What the cast's two devices offer. */
#pragma once

#include <ext_tensor/pointwise_loop.h>

EXT_BEGIN_C

/* The context of a cast's body or launcher. */
typedef struct cast_pair {
  ext_dtype from, to;
} cast_pair;

/* NULL if the loop's own conversion of halves is the whole cast. */
typedef ext_pointwise_body *cast_body_finder(ext_dtype from, ext_dtype to);

void launch_cast(const ext_loop_piece *piece, const void *pair);

EXT_END_C
