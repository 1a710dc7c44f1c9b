/* Internal: how a pass on the CPU loads and stores its values. rows_stages.h includes this once for
 * each computing type and instruction set.
 *
 * A pass takes 16 or 32 columns in each step. It loads each input into a small array of lanes, runs
 * the scalar stage over those in a loop that the compiler vectorises, and stores or sums each
 * result. The table of values is a constant, so the compiler unrolls the loops over it, and keeps
 * the lanes in registers. A tensor's dtype is tested at run time: that branch costs less than
 * compiling each pass for each dtype would.
 *
 * The includer defines:
 *
 *   ext_real_         the computing type
 *   EXT_LANES_ISA_    the instruction set's name
 *   EXT_TARGET_       its function attribute
 *   EXT_BYTES_        the size of its vectors
 *
 * EXT_OWN_(name) is a name with that type and instruction set appended. */
#define EXT_OWN_(name) EXT_FOR_ISA_(name, ext_real_, EXT_LANES_ISA_)
#define EXT_TAKES_HALVES_ (EXT_BYTES_ > 16 && EXT_JOIN(EXT_SIZE_OF, ext_real_) == 4)
#define EXT_LANES_ EXT_ROW_LANES_(EXT_BYTES_)
#define EXT_VECTORS_ (EXT_LANES_ * (int)sizeof(ext_real_) / EXT_BYTES_)
#define ext_reals_ EXT_OWN_(ext_reals)
#define ext_words_ EXT_OWN_(ext_words)
#define ext_halves_ EXT_OWN_(ext_halves)

typedef ext_real_ ext_reals_ __attribute__((vector_size(EXT_BYTES_), aligned(sizeof(ext_real_))));

/* Conversions of 16-bit floats. They are in assembly, as <immintrin.h> would slow every build. */
#if EXT_TAKES_HALVES_
typedef uint32_t ext_words_ __attribute__((vector_size(EXT_BYTES_)));
typedef uint16_t ext_halves_ __attribute__((vector_size(EXT_BYTES_ / 2), aligned(2)));

EXT_TARGET_ EXT_INLINE ext_reals_ EXT_OWN_(ext_from_float16)(ext_halves_ halves) {
  ext_reals_ reals;
  __asm__("vcvtph2ps %1, %0" : "=v"(reals) : EXT_VECTOR_OPERAND_(halves));
  return reals;
}

EXT_TARGET_ EXT_INLINE ext_reals_ EXT_OWN_(ext_from_bfloat16)(ext_halves_ halves) {
  ext_words_ words;
  __asm__("vpmovzxwd %1, %0" : "=v"(words) : EXT_VECTOR_OPERAND_(halves));
  return (ext_reals_)(words << 16);
}

EXT_TARGET_ EXT_INLINE ext_halves_ EXT_OWN_(ext_to_float16)(ext_reals_ reals) {
  ext_halves_ halves;
  __asm__("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(reals));
  return halves;
}

/* To the nearest, with a tie going to even. A NaN's bits all become 1, so that it stays one. */
EXT_TARGET_ EXT_INLINE ext_halves_ EXT_OWN_(ext_to_bfloat16)(ext_reals_ reals) {
  /* Volatile, or GCC would build this constant anew for each vector. */
  static const volatile union {
    uint32_t each[16];
    ext_words_ all;
  } almost_halfway = {{[0 ... 15] = 0x7fff}};
  const ext_words_ bits = (ext_words_)reals, is_odd = bits << 15 >> 31;
  const ext_words_ codes =
      ((bits + almost_halfway.all + is_odd) | (ext_words_)(reals != reals)) >> 16;
  ext_halves_ halves;
#if EXT_BYTES_ == 64
  __asm__("vpmovdw %1, %0" : "=v"(halves) : "v"(codes));
#else
  __asm__("vextracti128 $1, %1, %0; vpackusdw %0, %x1, %0" : "=&x"(halves) : "x"(codes));
#endif
  return halves;
}
#endif

/* Loads one step's lanes, from element `at` of the value's array on. */
EXT_TARGET_ EXT_INLINE void EXT_OWN_(ext_load)(const ext_row_arrays *from, int64_t at,
                                               __attribute__((unused)) ext_row_role role,
                                               bool prefetches, ext_reals_ *lanes) {
  ext_reals_ loaded[EXT_VECTORS_]; /* unlike `lanes`, this stays in registers across a branch */
#if EXT_TAKES_HALVES_
  /* Only an element input is often still in 16 bits: the library widens most others first. */
  const bool has_halves = role != EXT_GATHERED_INPUT && from->use != EXT_ROW_AS_IS_;
  if (role == EXT_ELEMENT_INPUT ? has_halves : __builtin_expect(has_halves, 0)) {
    const ext_halves_ *halves = (const ext_halves_ *)((const uint16_t *)from->of_elements + at);
    if (prefetches) ext_prefetch_ahead_(halves, EXT_LANES_ * sizeof(uint16_t));
    if (from->use == EXT_ROW_AS_FLOAT16_) {
      EXT_UNROLLED_(j, EXT_VECTORS_) loaded[j] = EXT_OWN_(ext_from_float16)(halves[j]);
    } else {
      EXT_UNROLLED_(j, EXT_VECTORS_) loaded[j] = EXT_OWN_(ext_from_bfloat16)(halves[j]);
    }
  } else
#endif
  {
    const ext_reals_ *reals = (const ext_reals_ *)((const ext_real_ *)from->of_elements + at);
    if (prefetches) ext_prefetch_ahead_(reals, sizeof loaded);
    EXT_UNROLLED_(j, EXT_VECTORS_) loaded[j] = reals[j];
  }
  EXT_UNROLLED_(j, EXT_VECTORS_) lanes[j] = loaded[j];
}

/* Stores one step's lanes, or adds them to an output's sums over rows. */
EXT_TARGET_ EXT_INLINE void EXT_OWN_(ext_store)(const ext_row_arrays *to, int64_t at,
                                                ext_row_role role, const ext_reals_ *lanes) {
  const bool is_tensor = role == EXT_ELEMENT_OUTPUT || role == EXT_BROADCAST_OUTPUT;
#if EXT_TAKES_HALVES_
  if (is_tensor && (to->use == EXT_ROW_AS_FLOAT16_ || to->use == EXT_ROW_AS_BFLOAT16_)) {
    ext_halves_ *halves = (ext_halves_ *)((uint16_t *)to->of_elements + at);
    ext_prefetch_ahead_(halves, EXT_LANES_ * sizeof(uint16_t));
    if (to->use == EXT_ROW_AS_FLOAT16_) {
      EXT_UNROLLED_(j, EXT_VECTORS_) halves[j] = EXT_OWN_(ext_to_float16)(lanes[j]);
    } else {
      EXT_UNROLLED_(j, EXT_VECTORS_) halves[j] = EXT_OWN_(ext_to_bfloat16)(lanes[j]);
    }
    return;
  }
#endif
  ext_reals_ *reals = (ext_reals_ *)((ext_real_ *)to->of_elements + at);
  if (role > EXT_ELEMENT_OUTPUT && to->use == EXT_ROW_AS_SUMS_) {
    EXT_UNROLLED_(j, EXT_VECTORS_) reals[j] += lanes[j];
  } else {
    if (is_tensor) ext_prefetch_ahead_(reals, EXT_LANES_ * sizeof(ext_real_));
    EXT_UNROLLED_(j, EXT_VECTORS_) reals[j] = lanes[j];
  }
}

/* Adds the first `count` terms, each to its own lane of the sums. The rest are padding. */
EXT_TARGET_ EXT_INLINE void EXT_OWN_(ext_add_terms)(ext_reals_ *sums, const ext_reals_ *terms,
                                                    int64_t count) {
  if (__builtin_expect(count >= EXT_LANES_, 1)) {
    EXT_UNROLLED_(j, EXT_VECTORS_) sums[j] += terms[j];
    return;
  }
  static const ext_real_ columns[] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10,
                                      11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21,
                                      22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
  typedef __typeof__(sums[0] < terms[0]) mask;
  EXT_UNROLLED_(j, EXT_VECTORS_) {
    const mask is_there = ((const ext_reals_ *)columns)[j] < (ext_real_)count;
    sums[j] += (ext_reals_)(is_there & (mask)terms[j]);
  }
}

/* The sum of all the lanes. */
EXT_TARGET_ EXT_INLINE ext_real_ EXT_OWN_(ext_sum_of_lanes)(const ext_reals_ *sums) {
  ext_reals_ all = sums[0];
  EXT_UNROLLED_(j, EXT_VECTORS_ - 1) all += sums[j + 1];
  ext_real_ __attribute__((vector_size(16))) pieces[EXT_BYTES_ / 16], few;
  memcpy(pieces, &all, sizeof all);
  few = pieces[0];
  EXT_UNROLLED_(j, EXT_BYTES_ / 16 - 1) few += pieces[j + 1];
  const int last = sizeof few / sizeof few[0] - 1;
  return last == 1 ? few[0] + few[1] : (few[0] + few[last - 1]) + (few[1] + few[last]);
}

/* ---- The four steps of EXT_PASS_LOOP_ ---- */

/* Clears the sums, and copies the row's own values, so that the compiler need not read them again
 * after each store. */
EXT_TARGET_ EXT_INLINE void EXT_OWN_(ext_begin_row)(ext_pass_ pass, int64_t row, ext_real_ *reals,
                                                    int64_t *integers,
                                                    ext_real_ (*sums)[EXT_ROW_MOST_LANES_]) {
  EXT_UNROLLED_(k, pass.count) {
    if (pass.values[k].role >= EXT_ELEMENT_INPUT) continue;
    if (pass.values[k].is_integer) {
      integers[k] = ((const int64_t *)pass.arrays[k].of_rows)[row];
    } else {
      reals[k] = ((const ext_real_ *)pass.arrays[k].of_rows)[row];
    }
    if (ext_lanes_use_in_(pass, k) == EXT_LANES_ARE_SUMMED_)
      EXT_UNROLLED_(j, EXT_VECTORS_)((ext_reals_ *)sums[k])[j] = (ext_reals_){0};
  }
}

EXT_TARGET_ EXT_INLINE void EXT_OWN_(ext_load_inputs)(ext_pass_ pass, int64_t row, int64_t column,
                                                      ext_real_ (*lanes)[EXT_ROW_MOST_LANES_]) {
  EXT_UNROLLED_(k, pass.count) {
    if (ext_lanes_use_in_(pass, k) != EXT_LANES_ARE_LOADED_) continue;
    const bool is_first_use = __builtin_ctz(pass.values[k].passes) == pass.number;
    EXT_OWN_(ext_load)(&pass.arrays[k], row * pass.arrays[k].pitch + column, pass.values[k].role,
                       is_first_use && pass.values[k].role == EXT_ELEMENT_INPUT,
                       (ext_reals_ *)lanes[k]);
  }
}

EXT_TARGET_ EXT_INLINE void EXT_OWN_(ext_store_results)(ext_pass_ pass, int64_t row, int64_t column,
                                                        ext_real_ (*lanes)[EXT_ROW_MOST_LANES_],
                                                        ext_real_ (*sums)[EXT_ROW_MOST_LANES_]) {
  EXT_UNROLLED_(k, pass.count) {
    const ext_reals_ *results = (const ext_reals_ *)lanes[k];
    if (ext_lanes_use_in_(pass, k) == EXT_LANES_ARE_SUMMED_) {
      EXT_OWN_(ext_add_terms)((ext_reals_ *)sums[k], results, pass.columns - column);
    } else if (ext_lanes_use_in_(pass, k) == EXT_LANES_ARE_STORED_) {
      EXT_OWN_(ext_store)(&pass.arrays[k], row * pass.arrays[k].pitch + column, pass.values[k].role,
                          results);
    }
  }
}

/* Writes each sum over this tile's columns to the value's `of_rows`. If the row has more tiles, the
 * library adds those partial sums up. */
EXT_TARGET_ EXT_INLINE void EXT_OWN_(ext_end_row)(ext_pass_ pass, int64_t row,
                                                  ext_real_ (*sums)[EXT_ROW_MOST_LANES_]) {
  EXT_UNROLLED_(k, pass.count) {
    if (ext_lanes_use_in_(pass, k) == EXT_LANES_ARE_SUMMED_)
      ((ext_real_ *)pass.arrays[k].of_rows)[row] =
          EXT_OWN_(ext_sum_of_lanes)((ext_reals_ *)sums[k]);
  }
}

#undef EXT_OWN_
#undef EXT_TAKES_HALVES_
#undef EXT_LANES_
#undef EXT_VECTORS_
#undef ext_reals_
#undef ext_words_
#undef ext_halves_
#undef ext_real_
