/* The two units by which kernels align their accesses to memory. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
  PACK_BYTES = 16,       /* what a GPU thread moves in one instruction, from an aligned address */
  CACHE_LINE_BYTES = 64, /* on the CPU */
};

/* Whether `address` and `bytes` are both multiples of a pack. To test several sizes and strides at
 * once, pass their bitwise OR as `bytes`. */
static inline bool is_whole_packs(const void *address, int64_t bytes) {
  return ((uintptr_t)address | (uint64_t)bytes) % PACK_BYTES == 0;
}
