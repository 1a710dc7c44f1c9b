/* Random numbers that are the same on the CPU and the GPU, and in whatever order they are drawn.
 *
 * The generator is Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). It is counter-based: it has
 * no state, and number i is a hash of i and the seed. So any thread can draw any number, and a
 * gradient can draw again the very numbers that the forward drew. For dropout:
 *
 *   bool keep = ext_uniform(seed, index_of_element, 0) >= p;
 *
 * A *stream* is one of many independent sequences that share a seed. */
#ifndef EXT_TENSOR_RANDOM_H
#define EXT_TENSOR_RANDOM_H

#include <ext_tensor/numeric.h>

/* 128 random bits. Frozen. */
typedef struct ext_random_bits {
  uint32_t words[4];
} ext_random_bits;

/* Block number `block` of a stream. Philox's key is `seed`, and its counter is `block` and then
 * `stream`, low words first. The multipliers and the key's increments below are the algorithm's. */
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

/* Number `index` of a stream, in [0, 1). It is word `index % 4` of block `index / 4`, so a loop
 * over neighbouring numbers is four times as fast if it calls ext_philox itself. */
EXT_INLINE float ext_uniform(uint64_t seed, uint64_t index, uint64_t stream) {
  ext_random_bits bits = ext_philox(seed, index / 4, stream);
  uint32_t even = index & 2 ? bits.words[2] : bits.words[0];
  uint32_t odd = index & 2 ? bits.words[3] : bits.words[1];
  return ext_uniform_of(index & 1 ? odd : even);
}

#endif
