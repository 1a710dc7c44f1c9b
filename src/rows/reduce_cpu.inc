/* The reductions for one type of terms. reduce_cpu.c includes this once for each, and defines:
 *
 *   term              the type
 *   field             the member of ext_row_number that holds one
 *   PLUS(a, b)        the sum of two vectors
 *   LOWEST, HIGHEST   the type's range
 *   LARGEST_FINITE    for a float type only, which then gets a logsumexp
 *
 * OWN(name) is a name with the type appended. */
#define OWN(name) EXT_JOIN(name, term)

typedef term OWN(vector) __attribute__((vector_size(EXT_VECTOR_BYTES), aligned(sizeof(term))));
enum { OWN(LANES) = EXT_VECTOR_BYTES / sizeof(term) };
typedef term OWN(short_vector) __attribute__((vector_size(16)));

/* The lane-wise sum, max or min of two vectors of any one length. A NaN in either is kept, and a
 * sum of integers wraps. */
#define COMBINE(role, a, b)                                           \
  ((role) == EXT_ROW_SUM   ? PLUS(a, b)                               \
   : (role) == EXT_ROW_MAX ? SELECT(((a) > (b)) | ((a) != (a)), a, b) \
                           : SELECT(((a) < (b)) | ((a) != (a)), a, b))

/* Reduces a vector's lanes to one, by halving: first in 16-byte vectors, and then within the
 * last. */
EXT_INLINE term OWN(fold_lanes)(ext_row_role role, OWN(vector) a) {
  OWN(short_vector) pieces[EXT_VECTOR_BYTES / 16];
  memcpy(pieces, &a, sizeof a);
  for (int distance = EXT_VECTOR_BYTES / 32; distance > 0; distance /= 2) {
    for (int i = 0; i < distance; i++) pieces[i] = COMBINE(role, pieces[i], pieces[distance + i]);
  }
  OWN(short_vector) all = pieces[0];
  for (int distance = 8 / sizeof(term); distance > 0; distance /= 2) {
    OWN(short_vector) upper = all;
    for (int i = 0; i < distance; i++) upper[i] = all[distance + i];
    all = COMBINE(role, all, upper);
  }
  return all[0];
}

/* The sum, the largest or the smallest of `padded` terms. Four accumulators keep the processor's
 * units busy, and each sums fewer terms. */
EXT_INLINE term OWN(fold)(ext_row_role role, term identity, const term *terms, int padded) {
  const OWN(vector) *next = (const OWN(vector) *)terms,
                    *end = (const OWN(vector) *)(terms + padded);
  OWN(vector) a = identity + (OWN(vector)){0}, b = a, c = a, d = a;
  for (; end - next >= 4; next += 4) {
    a = COMBINE(role, a, next[0]);
    b = COMBINE(role, b, next[1]);
    c = COMBINE(role, c, next[2]);
    d = COMBINE(role, d, next[3]);
  }
  for (; next < end; next++) a = COMBINE(role, a, next[0]);
  a = COMBINE(role, a, b);
  c = COMBINE(role, c, d);
  a = COMBINE(role, a, c);
  return OWN(fold_lanes)(role, a);
}

/* Fills the rest of the last vector with `identity`. It stores that vector whole, as the processor
 * can't forward several small stores to one wide load. */
EXT_INLINE void OWN(pad)(term *terms, int count, term identity) {
  if (count % OWN(LANES) == 0) return;
  OWN(vector) lanes, *last = (OWN(vector) *)(terms + (count & -OWN(LANES)));
  for (int i = 0; i < OWN(LANES); i++) lanes[i] = (term)i;
  *last = SELECT(lanes < (term)(count % OWN(LANES)), *last, identity + (OWN(vector)){0});
}

/* The first term that is equal to `wanted`, or is NaN. */
EXT_INLINE int OWN(position_of)(term wanted, const term *terms, int count) {
  int first = count;
#pragma omp simd reduction(min : first)
  for (int i = 0; i < count; i++) {
    int here = (terms[i] == wanted) | (terms[i] != terms[i]) ? i : count;
    first = here < first ? here : first;
  }
  return first;
}

EXT_INLINE row_partial OWN(reduce_row)(ext_row_role role, term *terms, int count,
                                       int64_t first_column) {
  const int padded = (count + OWN(LANES) - 1) & -OWN(LANES);
  const ext_row_role first = role == EXT_ROW_SUM || role == EXT_ROW_MIN ? role : EXT_ROW_MAX;
  const term identity = first == EXT_ROW_SUM ? 0 : first == EXT_ROW_MIN ? HIGHEST : LOWEST;
  OWN(pad)(terms, count, identity);
  row_partial partial = {{0}, {0}};
  term result = OWN(fold)(first, identity, terms, padded);
  if (role == EXT_ROW_ARGMAX)
    partial.extra.integer = first_column + OWN(position_of)(result, terms, count);
#ifdef LARGEST_FINITE
  if (role == EXT_ROW_LOGSUMEXP) {
    /* Keep the largest term finite, so that no subtraction below is infinity minus infinity. */
    result = result < -LARGEST_FINITE  ? -LARGEST_FINITE
             : result < LARGEST_FINITE ? result
                                       : LARGEST_FINITE;
#pragma omp simd
    for (int i = 0; i < padded; i++)
      terms[i] = EXT_FOR_TYPE_(ext_exp_of, term)(terms[i] - result, FUSES);
    partial.extra.floating = OWN(fold)(EXT_ROW_SUM, 0, terms, padded);
  }
#endif
  partial.value.field = result;
  return partial;
}

static void OWN(reduce)(ext_row_role role, term *terms, int rows, int pitch, int count,
                        int64_t first_column, row_partial *results) {
  for (row_partial *result = results; result < results + rows; result++, terms += pitch) {
    switch (role) { /* so that each is compiled for its own role */
      case EXT_ROW_SUM: *result = OWN(reduce_row)(EXT_ROW_SUM, terms, count, 0); break;
      case EXT_ROW_MAX: *result = OWN(reduce_row)(EXT_ROW_MAX, terms, count, 0); break;
      case EXT_ROW_MIN: *result = OWN(reduce_row)(EXT_ROW_MIN, terms, count, 0); break;
      case EXT_ROW_ARGMAX:
        *result = OWN(reduce_row)(EXT_ROW_ARGMAX, terms, count, first_column);
        break;
      default: *result = OWN(reduce_row)(EXT_ROW_LOGSUMEXP, terms, count, 0);
    }
  }
}

#undef OWN
#undef COMBINE
#undef PLUS
#undef term
#undef field
#undef LOWEST
#undef HIGHEST
#undef LARGEST_FINITE
