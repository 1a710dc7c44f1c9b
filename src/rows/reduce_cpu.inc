/* The reductions of one type of terms. The includer defines `term`, the `field` of ext_row_number
 * that holds one, how to add two, and their range. */
#define OWN(name) EXT_JOIN(name, term)

typedef term OWN(vector) __attribute__((vector_size(EXT_VECTOR_BYTES), aligned(sizeof(term))));
enum { OWN(LANES) = EXT_VECTOR_BYTES / sizeof(term) };
typedef term OWN(quad) __attribute__((vector_size(16)));

/* Serves vectors of any length. A sum of integers wraps. */
#define COMBINE(role, a, b)                                           \
  ((role) == EXT_ROW_SUM   ? PLUS(a, b)                               \
   : (role) == EXT_ROW_MAX ? SELECT(((a) > (b)) | ((a) != (a)), a, b) \
                           : SELECT(((a) < (b)) | ((a) != (a)), a, b))

EXT_INLINE term OWN(fold_lanes)(ext_row_role role, OWN(vector) a) {
  OWN(quad) quads[EXT_VECTOR_BYTES / 16];
  memcpy(quads, &a, sizeof a);
  for (int half = EXT_VECTOR_BYTES / 32; half > 0; half /= 2) {
    for (int i = 0; i < half; i++) quads[i] = COMBINE(role, quads[i], quads[half + i]);
  }
  OWN(quad) all = quads[0];
  for (int half = 8 / sizeof(term); half > 0; half /= 2) {
    OWN(quad) upper = all;
    for (int i = 0; i < half; i++) upper[i] = all[half + i];
    all = COMBINE(role, all, upper);
  }
  return all[0];
}

/* The sum, the largest or the smallest of `padded` terms. Four running results keep the processor's
 * units busy, and each sums fewer terms. */
EXT_INLINE term OWN(fold)(ext_row_role role, term nothing, const term *terms, int padded) {
  const OWN(vector) *next = (const OWN(vector) *)terms,
                    *end = (const OWN(vector) *)(terms + padded);
  OWN(vector) a = nothing + (OWN(vector)){0}, b = a, c = a, d = a;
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

/* In whole vectors, as one that is stored in pieces can't be loaded until they reach the cache. */
EXT_INLINE void OWN(pad)(term *terms, int count, term nothing) {
  if (count % OWN(LANES) == 0) return;
  OWN(vector) lanes, *last = (OWN(vector) *)(terms + (count & -OWN(LANES)));
  for (int i = 0; i < OWN(LANES); i++) lanes[i] = (term)i;
  *last = SELECT(lanes < (term)(count % OWN(LANES)), *last, nothing + (OWN(vector)){0});
}

EXT_INLINE int OWN(position_of)(term wanted, const term *terms, int count) {
  int first = count;
#pragma omp simd reduction(min : first)
  for (int i = 0; i < count; i++) {
    int here = (terms[i] == wanted) | (terms[i] != terms[i]) ? i : count;
    first = here < first ? here : first;
  }
  return first;
}

EXT_INLINE row_total OWN(reduce_row)(ext_row_role role, term *terms, int count,
                                     int64_t first_column) {
  const int padded = (count + OWN(LANES) - 1) & -OWN(LANES);
  const ext_row_role first = role == EXT_ROW_SUM || role == EXT_ROW_MIN ? role : EXT_ROW_MAX;
  const term nothing = first == EXT_ROW_SUM ? 0 : first == EXT_ROW_MIN ? HIGHEST : LOWEST;
  OWN(pad)(terms, count, nothing);
  row_total total = {{0}, {0}};
  term result = OWN(fold)(first, nothing, terms, padded);
  if (role == EXT_ROW_ARGMAX)
    total.extra.integer = first_column + OWN(position_of)(result, terms, count);
#ifdef LARGEST_FINITE
  if (role == EXT_ROW_LOGSUMEXP) {
    /* With a finite m, no term - m is infinity less infinity. */
    result = result < -LARGEST_FINITE  ? -LARGEST_FINITE
             : result < LARGEST_FINITE ? result
                                       : LARGEST_FINITE;
#pragma omp simd
    for (int i = 0; i < padded; i++)
      terms[i] = EXT_FOR_TYPE_(ext_exp_of, term)(terms[i] - result, FUSES);
    total.extra.floating = OWN(fold)(EXT_ROW_SUM, 0, terms, padded);
  }
#endif
  total.value.field = result;
  return total;
}

static void OWN(reduce)(ext_row_role role, term *terms, int rows, int pitch, int count,
                        int64_t first_column, row_total *totals) {
  for (row_total *total = totals; total < totals + rows; total++, terms += pitch) {
    switch (role) { /* so that each is compiled for its own role */
      case EXT_ROW_SUM: *total = OWN(reduce_row)(EXT_ROW_SUM, terms, count, 0); break;
      case EXT_ROW_MAX: *total = OWN(reduce_row)(EXT_ROW_MAX, terms, count, 0); break;
      case EXT_ROW_MIN: *total = OWN(reduce_row)(EXT_ROW_MIN, terms, count, 0); break;
      case EXT_ROW_ARGMAX:
        *total = OWN(reduce_row)(EXT_ROW_ARGMAX, terms, count, first_column);
        break;
      default: *total = OWN(reduce_row)(EXT_ROW_LOGSUMEXP, terms, count, 0);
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
