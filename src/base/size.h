/* Arithmetic on sizes that may be symbolic.
 *
 * A host that compiles, such as torch.compile, asks what shapes an op gives before it knows the
 * sizes: a batch may be just "s0". Our shape checks run unchanged on those, since a symbol is
 * encoded as an int64 far outside the range of real sizes. The functions below compute plain
 * numbers themselves, and pass any operation on a symbol to the host, which answers with another
 * symbol. */
#pragma once

#include <ext_tensor/numeric.h>

#include "base/error.h"

/* Symbol number i is encoded as FIRST_SYMBOL + i. No size, and no likely attribute, is
 * near that. */
#define FIRST_SYMBOL (INT64_MIN / 2)
#define MAX_SIZE_SYMBOLS (UINT64_C(1) << 32)

typedef enum size_question {
  SIZE_ADD,
  SIZE_SUB,
  SIZE_MUL,
  SIZE_DIV, /* rounds down */
  SIZE_MAX_OF,
  SIZE_SAME,  /* 1 if they are known to be equal */
  SIZE_MATCH, /* 1 if they can be, which the host then requires */
  SIZE_PIN,   /* the first one's value in this call; the host then compiles for it alone */
} size_question;

/* The host's arithmetic. If it can't answer it gives 1, and reports its own failure afterwards. */
typedef struct size_algebra {
  int64_t (*answer)(struct size_algebra *algebra, size_question question, int64_t a, int64_t b);
  ext_text (*name)(struct size_algebra *algebra, int64_t symbol);
} size_algebra;

/* NULL on a thread that is not inferring shapes, where nothing is a symbol. */
extern _Thread_local size_algebra *current_algebra;

COLD bool size_has_algebra(void);

EXT_INLINE bool size_is_symbol(int64_t size) {
  return (uint64_t)size - (uint64_t)FIRST_SYMBOL < MAX_SIZE_SYMBOLS && size_has_algebra();
}

EXT_INLINE bool size_either_is_symbol(int64_t a, int64_t b) {
  return size_is_symbol(a) || size_is_symbol(b);
}

COLD int64_t size_ask(size_question question, int64_t a, int64_t b);

/* These three give false on overflow. */
static inline bool size_add(int64_t a, int64_t b, int64_t *sum) {
  if (!size_either_is_symbol(a, b)) return !__builtin_add_overflow(a, b, sum);
  *sum = a == 0 ? b : b == 0 ? a : size_ask(SIZE_ADD, a, b);
  return true;
}

static inline bool size_sub(int64_t a, int64_t b, int64_t *difference) {
  if (!size_either_is_symbol(a, b)) return !__builtin_sub_overflow(a, b, difference);
  *difference = b == 0 ? a : size_ask(SIZE_SUB, a, b);
  return true;
}

static inline bool size_mul(int64_t a, int64_t b, int64_t *product) {
  if (!size_either_is_symbol(a, b)) return !__builtin_mul_overflow(a, b, product);
  *product = a == 1 ? b : b == 1 ? a : size_ask(SIZE_MUL, a, b);
  return true;
}

/* Rounds down. `b` is not 0, and `a` is not INT64_MIN if `b` is -1. */
static inline int64_t size_div(int64_t a, int64_t b) {
  if (b == 1) return a;
  if (size_either_is_symbol(a, b)) return size_ask(SIZE_DIV, a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline bool size_same(int64_t a, int64_t b) {
  return a == b || (size_either_is_symbol(a, b) && size_ask(SIZE_SAME, a, b));
}

static inline bool size_match(int64_t a, int64_t b) {
  return a == b || (size_either_is_symbol(a, b) && size_ask(SIZE_MATCH, a, b));
}

/* A symbol's sign is left for the real call to check. */
static inline bool size_is_negative(int64_t size) { return size < 0 && !size_is_symbol(size); }

/* To "pin" a size is to turn it into a plain number; see SIZE_PIN. */
static inline int64_t size_pin(int64_t size) {
  return size_is_symbol(size) ? size_ask(SIZE_PIN, size, 0) : size;
}

ext_text text_of_size(int64_t size);
