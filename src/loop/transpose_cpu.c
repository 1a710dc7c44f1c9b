/* Transposes a tile for cpu_tiles.c, in squares that are 16 bytes on a side: 4 by 4 floats, say.
 *
 * A square is transposed in registers by perfect shuffles. Each round interleaves ("zips") vector i
 * with vector i + side / 2, and log2(side) rounds finish it:
 *
 *   a0 a1 a2 a3        a0 c0 a1 c1        a0 b0 c0 d0
 *   b0 b1 b2 b3   ->   a2 c2 a3 c3   ->   a1 b1 c1 d1
 *   c0 c1 c2 c3        b0 d0 b1 d1        a2 b2 c2 d2
 *   d0 d1 d2 d3        b2 d2 b3 d3        a3 b3 c3 d3
 *
 * Every instruction set can interleave 16-byte vectors. */
#include <stdlib.h>

#include "base/dtype.h"
#include "loop/cursor.h"

enum {
  SIDE_BYTES = 16,
  LONG_COLUMN_BYTES = 1024, /* the hardware's prefetcher follows a longer column by itself */
};

/* ZIP(a, b, size, upper) interleaves the elements, of `size` bytes, from the lower or upper 8 bytes
 * of `a` and `b`. AVX2 does that in each 16 bytes of a vector, and so for two squares at once. */
#ifdef __AVX2__

enum { SQUARES = 2 };
typedef __m256i zip_vector;

#define ZIP_AS(type, a, b, upper) \
  ((upper) ? _mm256_unpackhi_##type(a, b) : _mm256_unpacklo_##type(a, b))
#define ZIP(a, b, size, upper)                \
  ((size) == 1   ? ZIP_AS(epi8, a, b, upper)  \
   : (size) == 2 ? ZIP_AS(epi16, a, b, upper) \
   : (size) == 4 ? ZIP_AS(epi32, a, b, upper) \
                 : ZIP_AS(epi64, a, b, upper))

EXT_INLINE zip_vector load_column(int squares, const char *first, const char *second) {
  if (squares == 1) return _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)first));
  return _mm256_loadu2_m128i((const __m128i *)second, (const __m128i *)first);
}

#else

enum { SQUARES = 1 };
typedef uint8_t zip_vector __attribute__((vector_size(SIDE_BYTES)));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (zip_vector){__VA_ARGS__})
#endif

/* The byte of `a` (0 to 15) or `b` (16 to 31) that goes to byte i of the result. */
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

EXT_INLINE zip_vector load_column(int squares, const char *first, const char *second) {
  (void)squares, (void)second;
  zip_vector loaded;
  memcpy(&loaded, first, sizeof loaded);
  return loaded;
}

#endif

/* A tile to transpose. `pitch` is the bytes between rows of `to`. `across` and `down` are the bytes
 * between columns and between rows of `from`. */
typedef struct tile_layout {
  char *to;
  const char *from;
  int64_t pitch, across, down, columns, rows;
} tile_layout;

/* Transposes one square, or two that lie side by side, of elements of `size` bytes. */
EXT_INLINE void transpose_squares(int64_t size, int squares, char *to, int64_t pitch,
                                  const char *from, int64_t across) {
  const int64_t side = SIDE_BYTES / size;
  zip_vector vectors[SIDE_BYTES], zipped[SIDE_BYTES];
#pragma GCC unroll 16
  for (int64_t i = 0; i < side; i++)
    vectors[i] = load_column(squares, from + i * across, from + (side + i) * across);
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctzll((uint64_t)side); round++) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < side / 2; i++) {
      zipped[2 * i] = ZIP(vectors[i], vectors[i + side / 2], size, 0);
      zipped[2 * i + 1] = ZIP(vectors[i], vectors[i + side / 2], size, 1);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < side; i++) vectors[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < side; i++) {
    zip_vector result = vectors[i];
    memcpy(to + i * pitch, &result, (size_t)squares * SIDE_BYTES);
  }
}

/* Where a tile's side is no multiple of a square's, the last square overlaps the one before. */
EXT_INLINE void transpose_in_squares(int64_t size, int squares, tile_layout tile) {
  const int64_t side = SIDE_BYTES / size, width = squares * side, column_bytes = tile.rows * size;
  const int64_t prefetch_distance = ext_max(width, PREFETCH_BYTES / column_bytes) * tile.across;
  for (int64_t next = 0; next < tile.columns; next += width) {
    int64_t column = ext_min(next, tile.columns - width);
    const char *from = tile.from + column * tile.across;
    char *to = tile.to + column * size;
    if (tile.across == column_bytes) {
      prefetch(from + prefetch_distance, width * tile.across);
    } else if (column_bytes <= LONG_COLUMN_BYTES) {
      for (int64_t i = 0; i < width; i++)
        prefetch(from + prefetch_distance + i * tile.across, column_bytes + CACHE_LINE - 1);
    }
    for (int64_t row = 0; row < tile.rows; row += side) {
      row = ext_min(row, tile.rows - side);
      transpose_squares(size, squares, to + row * tile.pitch, tile.pitch, from + row * size,
                        tile.across);
    }
  }
}

/* The fallback, which copies element by element. It is for a tile that is too thin for squares, is
 * strided both ways, or has 16-byte elements. It takes a few columns at a time, so that the cache
 * lines that one row reads are still there for the next. */
static void transpose_by_elements(int64_t size, tile_layout tile) {
  const int64_t column_tile_bytes = 4096; /* of the input's cache lines, to stay in the L1 cache */
  const int64_t column_tile = column_tile_bytes / ext_min(llabs(tile.across), CACHE_LINE);
  for (int64_t first = 0; first < tile.columns; first += column_tile) {
    const char *from = tile.from + first * tile.across;
    if (tile.across > 0 && tile.across <= CACHE_LINE)
      prefetch(from + column_tile_bytes, column_tile_bytes);
    for (int64_t row = 0; row < tile.rows; row++) {
      copy_spans(tile.to + row * tile.pitch + first * size, from + row * tile.down, size,
                 tile.across, size, ext_min(column_tile, tile.columns - first));
    }
  }
}

EXT_INLINE void transpose_sized(int64_t size, tile_layout tile) {
  if (tile.columns * size >= (int64_t)SQUARES * SIDE_BYTES) {
    transpose_in_squares(size, SQUARES, tile);
  } else {
    transpose_in_squares(size, 1, tile);
  }
}

void EXT_ISA_NAME(loop_transpose)(char *to, int64_t pitch, const loop_operand *in, int64_t columns,
                                  int64_t rows) {
  const int64_t size = dtype_table[in->dtype].size;
  tile_layout tile = {to,      in->data, pitch * size, in->strides[0] * size, in->strides[1] * size,
                      columns, rows};
  bool has_squares = tile.down == size && ext_min(columns, rows) * size >= SIDE_BYTES;
  switch (has_squares ? size : 0) {
    case 1: transpose_sized(1, tile); break;
    case 2: transpose_sized(2, tile); break;
    case 4: transpose_sized(4, tile); break;
    case 8: transpose_sized(8, tile); break;
    default: transpose_by_elements(size, tile);
  }
}
