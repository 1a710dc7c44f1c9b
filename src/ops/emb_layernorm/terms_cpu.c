/* Each token's term of emb_layernorm's gradient, on the CPU; see emb_layernorm.h. */
#include "../generic_cpu.h"
#include "../table_grad/sum_cpu.h"
#include "emb_layernorm.h"

enum {
  LINE_BYTES = 64,
  STEP_VECTORS = 4, /* so many share the cost of going through the tables */
  TOKENS_AHEAD = 4, /* a token's rows are prefetched so long before they are read */
};

/* What a token reads. */
typedef struct token {
  const char *y_grad, *rows[EXT_GATHER_MAX_TABLES];
  int64_t number, small_row;
} token;

EXT_INLINE void find_token(const token_terms *terms, int64_t size, int64_t number, token *t) {
  const ext_gather *gather = &terms->gather;
  const int64_t outer = number / gather->inner_size, inner = number % gather->inner_size;
  t->y_grad = (const char *)terms->y_grad + number * gather->width * size;
  t->number = number;
  t->small_row = 0; /* with no small table, that row takes terms which nothing reads */
  int k = 0;
  do {
    const int64_t id = ext_gather_id(&gather->tables[k], outer, inner);
    t->rows[k] = (const char *)gather->tables[k].data + id * gather->tables[k].row_stride * size;
    if (k == terms->small_table) t->small_row = id;
  } while (++k < gather->count);
}

EXT_INLINE void prefetch_ids(const ext_gather *gather, int64_t number) {
  const int64_t outer = number / gather->inner_size, inner = number % gather->inner_size;
  for (const ext_gather_table *t = gather->tables; t < gather->tables + gather->count; t++) {
    const int64_t at = outer * t->outer_stride + inner * t->inner_stride;
    __builtin_prefetch((const char *)t->ids + at * (t->ids_dtype == EXT_INT64 ? 8 : 4));
  }
}

#define real float
#define vector ext_f32v
#define REAL_DTYPE EXT_FLOAT32
#include "terms_cpu.inc"

#define real double
#define vector ext_f64v
#define REAL_DTYPE EXT_FLOAT64
#include "terms_cpu.inc"

terms_adder EXT_ISA_NAME(add_token_terms);

void EXT_ISA_NAME(add_token_terms)(const table_grad *g, const void *terms, const run_piece *piece) {
  FOR_DTYPE(((const token_terms *)terms)->gather.dtype, add_tokens, g, terms, piece);
}
