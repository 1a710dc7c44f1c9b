/* The kernels of a cast: loop bodies for the CPU, and a launcher for the GPU. cast.c calls them. */
#pragma once

#include <ext_tensor/pointwise_loop.h>

EXT_BEGIN_C

/* The context of a cast's body or launcher. */
typedef struct cast_pair {
  ext_dtype from, to;
} cast_pair;

/* Finds the CPU's body for a cast. The loop itself converts 16-bit floats to and from float32, so a
 * cast among those three needs no body, and gets NULL. */
typedef ext_pointwise_body *cast_body_finder(ext_dtype from, ext_dtype to);

void launch_cast(const ext_loop_piece *piece, const void *pair);

EXT_END_C
