/* Each token's term of emb_layernorm's gradient, on the CPU; see emb_layernorm.h. */
#include "../generic_cpu.h"
#include "../table_grad/sum_cpu.h"
#include "emb_layernorm.h"

enum {
  STEP_VECTORS = 4, /* so many share the cost of going through the tables */
  BATCH_TOKENS = 4, /* see prefetch_batch */
  TOKENS_AHEAD = 2, /* a token's rows are prefetched so long before they are read */
};

EXT_INLINE void prefetch_ends(const void *first, int64_t bytes) {
  __builtin_prefetch(first);
  __builtin_prefetch((const char *)first + bytes - 1);
}

/* Tokens come in no order, so each waits for its pages' addresses. Those waits overlap if a batch
 * of tokens is asked for at once. The picks must come a batch earlier than what they point to. */
EXT_INLINE void prefetch_batch(const table_grad *g, const token_terms *terms, int64_t key,
                               int64_t row_bytes, int64_t record_bytes) {
  for (int64_t i = key + BATCH_TOKENS; i < key + 2 * (int64_t)BATCH_TOKENS; i++) {
    const int64_t token = entry_at(g, i);
    prefetch_ends(&terms->picks[entry_at(g, i + BATCH_TOKENS)], sizeof(token_picks));
    prefetch_ends((const char *)terms->records + token * record_bytes, record_bytes);
    prefetch_ends((const char *)terms->y_grad + token * row_bytes, row_bytes);
    prefetch_ends(terms->picks[token].rows[prefetched_table(terms)], row_bytes);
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
