/* CRC-32 by "slicing by 16": each step looks up 16 bytes in 16 tables. The look-ups don't depend on
 * each other, so they overlap, where the usual loop must finish one byte before the next. */
#include "base/crc32.h"

#include <pthread.h>

enum { STEP = 16 }; /* bytes */

static const uint32_t polynomial = 0xEDB88320;
static pthread_once_t tabulated = PTHREAD_ONCE_INIT;
static uint32_t remainders[STEP][256]; /* [n][b] is for the byte b followed by n zero bytes */

static void tabulate(void) {
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t crc = byte;
    for (int n = 0; n < STEP; n++) {
      for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? polynomial : 0);
      remainders[n][byte] = crc;
    }
  }
}

uint32_t crc32_of(const void *bytes, size_t size) {
  pthread_once(&tabulated, tabulate);
  const uint8_t *at = bytes;
  uint32_t crc = UINT32_MAX;
  for (; size >= STEP; size -= STEP, at += STEP) {
    uint32_t next = 0;
#pragma GCC unroll 16
    for (int i = STEP - 1; i >= 0; i--)
      next ^= remainders[STEP - 1 - i][at[i] ^ (i < 4 ? (uint8_t)(crc >> 8 * i) : 0)];
    crc = next;
  }
  for (; size > 0; size--) crc = crc >> 8 ^ remainders[0][*at++ ^ (uint8_t)crc];
  return ~crc;
}
