// Internal: what a GPU thread knows of its row, and shows to stages through the macros of rows.cuh.
#ifndef EXT_TENSOR_DETAIL_ROWS_VALUES_CUH
#define EXT_TENSOR_DETAIL_ROWS_VALUES_CUH

#include <ext_tensor/detail/rows_access.cuh>

namespace ext::rows {

// Each array has an entry for each value of the program. Only those that are used take registers.
template <class C>
struct stage_values {
  using real = typename C::real;
  static constexpr bool is_coarse = C::is_coarse;

  const arguments<C> &args;
  int64_t origin;             // the column of this thread's first pack
  int column;                 // of the element, counted from there
  bool exists;                // false past a segment's last row
  char *addresses[C::count];  // of that pack in this row, or of the row's one value
  int64_t indices[C::count];  // the same for a uniform; for a gather, the row's number
  real row_reals[C::count], element_reals[C::count];
  real factors[C::count];  // see set_product
  int64_t row_integers[C::count], element_integers[C::count];

  __device__ explicit stage_values(const arguments<C> &given) : args(given) {}

  __device__ __forceinline__ void clear_factors() {
#pragma unroll
    for (real &factor : factors) factor = 1;
  }

  // The two are kept apart, so that a sum can multiply and add in one step. Any other use of the
  // element multiplies them first. Most factors are plainly 1, and then cost nothing.
  __device__ __forceinline__ void set_product(int k, real a, real b) {
    element_reals[k] = a;
    factors[k] = b;
  }

  __device__ __forceinline__ real &element(int k) {
    set_product(k, element_reals[k] * factors[k], 1);
    return element_reals[k];
  }

  template <class Slot>
  __device__ auto &of_row(Slot) {
    if constexpr (Slot::is_integer) {
      return row_integers[Slot::index];
    } else {
      return row_reals[Slot::index];
    }
  }

  template <class Slot>
  __device__ auto &of_element(Slot) {
    if constexpr (Slot::is_integer) {
      return element_integers[Slot::index];
    } else {
      return element(Slot::index);
    }
  }

  // Adds what `amount(slot, operand)` gives to the address, or the index, of each tensor.
  template <class F>
  __device__ __forceinline__ void advance(F amount) {
    each<C>([&](auto value) {
      using S = decltype(value);
      if constexpr (S::role == EXT_ELEMENT_UNIFORM || S::role == EXT_GATHERED_INPUT) {
        indices[S::index] += amount(value, args.operands[S::index]);
      } else if constexpr (S::role >= EXT_ELEMENT_INPUT || S::role == EXT_ROW_INPUT ||
                           S::role == EXT_ROW_OUTPUT) {
        addresses[S::index] += amount(value, args.operands[S::index]);
      }
    });
  }

  __device__ __forceinline__ void go_to_origin() {
#pragma unroll
    for (int k = 0; k < C::count; k++)
      addresses[k] = static_cast<char *>(args.operands[k].data), indices[k] = 0;
    origin = 0;
  }

  // In a plain kernel, whose grid has the second and third dims of rows as its own.
  template <class Slot>
  __device__ __forceinline__ uint64_t offset_of_piece(Slot, uint32_t row, uint32_t piece) const {
    const operand &o = args.operands[Slot::index];
    uint32_t units = Slot::role >= EXT_ELEMENT_INPUT ? piece * o.piece_step : 0;
    if (!Slot::is_column)
      units += row * o.short_strides[0] + blockIdx.y * o.short_strides[1] +
               blockIdx.z * o.short_strides[2];
    return uint64_t{units} * o.unit;
  }

  __device__ __forceinline__ void locate_piece(uint32_t row, uint32_t piece) {
    go_to_origin();
    origin = piece * C::piece;
    advance([&](auto value, const operand &) { return offset_of_piece(value, row, piece); });
  }

  __device__ __forceinline__ void locate_row(uint32_t segment, int64_t row) {
    go_to_origin();
    advance([&](auto value, const operand &o) { return value.is_column ? 0 : row * o.strides[0]; });
#pragma unroll 1
    for (int d = 1; d < args.ndim; d++) {
      const uint32_t outer = segment / uint32_t(args.shape[d]),
                     inner = segment - outer * uint32_t(args.shape[d]);
      advance(
          [&](auto value, const operand &o) { return value.is_column ? 0 : inner * o.strides[d]; });
      segment = outer;
    }
  }

  __device__ __forceinline__ void go_along(int64_t columns) {
    origin += columns;
    advance([&](auto value, const operand &o) {
      return value.role >= EXT_ELEMENT_INPUT ? columns * o.step : 0;
    });
  }

  __device__ __forceinline__ void go_to_next_row() {
    advance([&](auto value, const operand &o) { return value.is_column ? 0 : o.jump; });
  }

  template <int Index>
  __device__ typename slot<C, Index>::carrier entry(int64_t t) const {
    using S = slot<C, Index>;
    const operand &o = args.operands[Index];
    const int64_t ahead = (t - origin) * o.step;
    if (!exists || uint64_t(t) >= uint64_t(args.width)) return 0;
    if constexpr (S::role == EXT_ELEMENT_UNIFORM) {
      return draw_one(seed_of(o), indices[Index] + ahead, S::entry);
    } else {
      return unpack<S>(spread<typename S::element, 1>(o, addresses[Index] + ahead), 0);
    }
  }

  __device__ void check_index(int k, bool is_used, int64_t t) const {
    if (exists && is_used && uint64_t(t) >= uint64_t(args.width))
      report(args.sink, {{int64_t(args.operands[k].bits), t, args.width}});
  }
};

}  // namespace ext::rows

#endif
