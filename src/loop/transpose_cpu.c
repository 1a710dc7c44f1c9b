/* Transposes a tile in squares of 16-byte vectors, which every instruction set can interleave. */
#include <stdlib.h>

#include "base/dtype.h"
#include "loop/track.h"

enum {
  SIDE_BYTES = 16,
  LONG_COLUMN_BYTES = 1024, /* from which the hardware's prefetching follows a column */
};

#ifdef __AVX2__ /* which interleaves each half of a vector by itself, and so two squares at once \
                 */

enum { SQUARES = 2 };
typedef __m256i line;

#define ZIP_AS(type, a, b, upper) \
  ((upper) ? _mm256_unpackhi_##type(a, b) : _mm256_unpacklo_##type(a, b))
#define ZIP(a, b, size, upper)                \
  ((size) == 1   ? ZIP_AS(epi8, a, b, upper)  \
   : (size) == 2 ? ZIP_AS(epi16, a, b, upper) \
   : (size) == 4 ? ZIP_AS(epi32, a, b, upper) \
                 : ZIP_AS(epi64, a, b, upper))

EXT_INLINE line load_line(int squares, const char *first, const char *second) {
  if (squares == 1) return _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)first));
  return _mm256_loadu2_m128i((const __m128i *)second, (const __m128i *)first);
}

#else

enum { SQUARES = 1 };
typedef uint8_t line __attribute__((vector_size(SIDE_BYTES)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (line){__VA_ARGS__})
#endif

/* Takes elements of `size` bytes in turn from the lower or upper halves of `a` and `b`. */
#define PICK(size, upper, i) \
  (8 * (upper) + (i) / (2 * (size)) * (size) + (i) % (size) + (i) / (size) % 2 * 16)
#define PICK4(size, upper, i)                                                   \
  PICK(size, upper, i), PICK(size, upper, (i) + 1), PICK(size, upper, (i) + 2), \
      PICK(size, upper, (i) + 3)
#define ZIP_AS(size, a, b, upper)                                                    \
  SHUFFLE(a, b, PICK4(size, upper, 0), PICK4(size, upper, 4), PICK4(size, upper, 8), \
          PICK4(size, upper, 12))
#define ZIP(a, b, size, upper)            \
  ((size) == 1   ? ZIP_AS(1, a, b, upper) \
   : (size) == 2 ? ZIP_AS(2, a, b, upper) \
   : (size) == 4 ? ZIP_AS(4, a, b, upper) \
                 : ZIP_AS(8, a, b, upper))

EXT_INLINE line load_line(int squares, const char *first, const char *second) {
  (void)squares, (void)second;
  line loaded;
  memcpy(&loaded, first, sizeof loaded);
  return loaded;
}

#endif

/* Steps are in bytes. */
typedef struct tile {
  char *to;
  const char *from;
  int64_t pitch, across, down, columns, rows;
} tile;

/* Zipping the first half of the lines with the second, once for each bit of their number,
 * transposes them. */
EXT_INLINE void transpose_squares(int64_t size, int squares, char *to, int64_t pitch,
                                  const char *from, int64_t across) {
  const int64_t side = SIDE_BYTES / size;
  line lines[SIDE_BYTES], zipped[SIDE_BYTES];
#pragma GCC unroll 16
  for (int64_t i = 0; i < side; i++)
    lines[i] = load_line(squares, from + i * across, from + (side + i) * across);
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctzll((uint64_t)side); round++) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < side / 2; i++) {
      zipped[2 * i] = ZIP(lines[i], lines[i + side / 2], size, 0);
      zipped[2 * i + 1] = ZIP(lines[i], lines[i + side / 2], size, 1);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < side; i++) lines[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < side; i++) {
    line result = lines[i];
    memcpy(to + i * pitch, &result, (size_t)squares * SIDE_BYTES);
  }
}

/* A side that is no multiple of a square's ends with one that overlaps. */
EXT_INLINE void transpose_in_squares(int64_t size, int squares, tile t) {
  const int64_t side = SIDE_BYTES / size, width = squares * side, column_bytes = t.rows * size;
  const int64_t ahead = ext_max(width, PREFETCH_BYTES / column_bytes) * t.across;
  for (int64_t next = 0; next < t.columns; next += width) {
    int64_t column = ext_min(next, t.columns - width);
    const char *from = t.from + column * t.across;
    char *to = t.to + column * size;
    if (t.across == column_bytes) {
      prefetch(from + ahead, width * t.across);
    } else if (column_bytes <= LONG_COLUMN_BYTES) {
      for (int64_t i = 0; i < width; i++)
        prefetch(from + ahead + i * t.across, column_bytes + CACHE_LINE - 1);
    }
    for (int64_t row = 0; row < t.rows; row += side) {
      row = ext_min(row, t.rows - side);
      transpose_squares(size, squares, to + row * t.pitch, t.pitch, from + row * size, t.across);
    }
  }
}

/* For a tile that is too thin for squares, or is strided both ways. */
static void transpose_in_strips(int64_t size, tile t) {
  const int64_t span = 4096; /* bytes of a strip of columns, which stays in the L1 cache */
  const int64_t strip = span / ext_min(llabs(t.across), CACHE_LINE);
  for (int64_t first = 0; first < t.columns; first += strip) {
    const char *from = t.from + first * t.across;
    if (t.across > 0 && t.across <= CACHE_LINE) prefetch(from + span, span);
    for (int64_t row = 0; row < t.rows; row++) {
      copy_runs(t.to + row * t.pitch + first * size, from + row * t.down, size, t.across, size,
                ext_min(strip, t.columns - first));
    }
  }
}

EXT_INLINE void transpose_sized(int64_t size, tile t) {
  if (t.columns * size >= (int64_t)SQUARES * SIDE_BYTES) {
    transpose_in_squares(size, SQUARES, t);
  } else {
    transpose_in_squares(size, 1, t);
  }
}

loop_transposer EXT_ISA_NAME(loop_transpose);

void EXT_ISA_NAME(loop_transpose)(char *to, int64_t pitch, const loop_operand *in, int64_t columns,
                                  int64_t rows) {
  const int64_t size = dtype_table[in->dtype].size;
  tile t = {to,      in->data, pitch * size, in->strides[0] * size, in->strides[1] * size,
            columns, rows};
  bool has_squares = t.down == size && ext_min(columns, rows) * size >= SIDE_BYTES;
  switch (has_squares ? size : 0) {
    case 1: transpose_sized(1, t); break;
    case 2: transpose_sized(2, t); break;
    case 4: transpose_sized(4, t); break;
    case 8: transpose_sized(8, t); break;
    default: transpose_in_strips(size, t);
  }
}
