/* Tests whether data can be moved in whole packs. A pack is the 16 bytes that a GPU thread loads or
 * stores in one instruction, for which the address must be a multiple of 16. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { PACK_BYTES = 16 };

/* Whether `address` and `bytes` are both multiples of a pack. To test several sizes and strides at
 * once, pass their bitwise OR as `bytes`. */
static inline bool is_whole_packs(const void *address, int64_t bytes) {
  return ((uintptr_t)address | (uint64_t)bytes) % PACK_BYTES == 0;
}
