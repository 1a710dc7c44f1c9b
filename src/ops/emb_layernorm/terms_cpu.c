/* The terms_adder of emb_layernorm's gradient on the CPU. It recomputes each token's term, and adds
 * it to the sums of table_grad.h. See emb_layernorm.h; the loops are in terms_cpu.inc. */
#include "../generic_cpu.h"
#include "../table_grad/sum_cpu.h"
#include "emb_layernorm.h"

enum {
  STEP_VECTORS = 4, /* vectors taken at once, which share the cost of the loop over the tables */
  BATCH_TOKENS = 4, /* see prefetch_batch */
  TOKENS_AHEAD = 2, /* a token's rows are prefetched this many tokens before they are read */
};

EXT_INLINE void prefetch_ends(const void *first, int64_t bytes) {
  __builtin_prefetch(first);
  __builtin_prefetch((const char *)first + bytes - 1);
}

/* Sorted tokens lie anywhere in memory, so each one is likely to miss the TLB. Those misses overlap
 * if a batch of tokens is prefetched at once. The token_rows are fetched one batch earlier still,
 * since they hold addresses to prefetch. */
EXT_INLINE void prefetch_batch(const table_grad *grad, const token_terms *terms, int64_t key,
                               int64_t row_bytes, int64_t record_bytes) {
  for (int64_t i = key + BATCH_TOKENS; i < key + 2 * (int64_t)BATCH_TOKENS; i++) {
    const int64_t token = entry_at(grad, i);
    prefetch_ends(&terms->rows_of_tokens[entry_at(grad, i + BATCH_TOKENS)], sizeof(token_rows));
    prefetch_ends((const char *)terms->records + token * record_bytes, record_bytes);
    prefetch_ends((const char *)terms->y_grad + token * row_bytes, row_bytes);
    prefetch_ends(terms->rows_of_tokens[token].rows[prefetched_table(terms)], row_bytes);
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

void EXT_ISA_NAME(add_token_terms)(const table_grad *grad, const void *terms,
                                   const segment_piece *piece) {
  FOR_DTYPE(((const token_terms *)terms)->gather.dtype, add_tokens, grad, terms, piece);
}
