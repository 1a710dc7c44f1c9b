/* Random numbers that are the same on the CPU and the GPU, and in whatever order they are drawn.
 *
 * The generator is Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). It has no state: it
 * scrambles a counter under a key, so a gradient can draw again what the forward drew.
 */
#ifndef EXT_TENSOR_RANDOM_H
#define EXT_TENSOR_RANDOM_H

#include <ext_tensor/numeric.h>

/* Frozen. */
typedef struct ext_random_bits {
  uint32_t words[4];
} ext_random_bits;

/* The key is `seed`, and the counter is `block` and then `stream`, low words first. */
EXT_INLINE ext_random_bits ext_philox(uint64_t seed, uint64_t block, uint64_t stream) {
  uint32_t a = (uint32_t)block, b = (uint32_t)(block >> 32);
  uint32_t c = (uint32_t)stream, d = (uint32_t)(stream >> 32);
#ifdef __CUDA_ARCH__
#pragma unroll
#elif !defined(__CUDACC__)
#pragma GCC unroll 10
#endif
  for (uint32_t round = 0; round < 10; round++) {
    uint64_t of_a = (uint64_t)a * 0xD2511F53U, of_c = (uint64_t)c * 0xCD9E8D57U;
    a = (uint32_t)(of_c >> 32) ^ b ^ ((uint32_t)seed + round * 0x9E3779B9U);
    b = (uint32_t)of_c;
    c = (uint32_t)(of_a >> 32) ^ d ^ ((uint32_t)(seed >> 32) + round * 0xBB67AE85U);
    d = (uint32_t)of_a;
  }
  ext_random_bits bits = {{a, b, c, d}};
  return bits;
}

/* The top 24 bits of a word, as a number in [0, 1). */
EXT_INLINE float ext_uniform_of(uint32_t word) { return (float)(int32_t)(word >> 8) * 0x1p-24F; }

/* Number `index` of a stream, in [0, 1). Four neighbours share one block of ext_philox, so a loop
 * is four times as fast if it calls that itself. */
EXT_INLINE float ext_uniform(uint64_t seed, uint64_t index, uint64_t stream) {
  ext_random_bits bits = ext_philox(seed, index / 4, stream);
  uint32_t even = index & 2 ? bits.words[2] : bits.words[0];
  uint32_t odd = index & 2 ? bits.words[3] : bits.words[1];
  return ext_uniform_of(index & 1 ? odd : even);
}

#endif
