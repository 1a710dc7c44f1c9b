// Internal: what a GPU thread knows of its current row, and where that row is in each tensor.
//
// A stage is passed a stage_values, and the macros of rows.cuh read and write its fields.
// EXT_ROW(k), for example, is `row_reals[k]`.
#ifndef EXT_TENSOR_DETAIL_ROWS_VALUES_CUH
#define EXT_TENSOR_DETAIL_ROWS_VALUES_CUH

#include <ext_tensor/detail/rows_access.cuh>

namespace ext::rows {

// Each array has an entry for each value of the program. All indices are constants once the stages
// are inlined, so only the entries that are used take registers.
template <class Program>
struct stage_values {
  using real = typename Program::real;
  static constexpr bool allows_quick_math = Program::allows_quick_math;

  const kernel_params<Program> &params;
  int64_t origin;                   // the column of this thread's first pack
  int column;                       // of the current element, counted from `origin`
  bool has_row;                     // false for a group that is past its segment's last row
  char *addresses[Program::count];  // of the first pack in this row, or of the row's one value
  int64_t
      indices[Program::count];  // in place of that: a uniform's index, or a gathered row's number
  real row_reals[Program::count], element_reals[Program::count];
  real factors[Program::count];  // see set_product
  int64_t row_integers[Program::count], element_integers[Program::count];

  __device__ explicit stage_values(const kernel_params<Program> &given) : params(given) {}

  __device__ __forceinline__ void clear_factors() {
#pragma unroll
    for (real &factor : factors) factor = 1;
  }

  // For EXT_SET_PRODUCT. The two factors are kept apart, so that a sum can multiply and add in one
  // instruction. Any other use of the element multiplies them first. Most factors are the constant
  // 1, and then cost nothing.
  __device__ __forceinline__ void set_product(int k, real a, real b) {
    element_reals[k] = a;
    factors[k] = b;
  }

  __device__ __forceinline__ real &element(int k) {
    set_product(k, element_reals[k] * factors[k], 1);
    return element_reals[k];
  }

  template <class Value>
  __device__ auto &of_row(Value) {
    if constexpr (Value::is_integer) {
      return row_integers[Value::index];
    } else {
      return row_reals[Value::index];
    }
  }

  template <class Value>
  __device__ auto &of_element(Value) {
    if constexpr (Value::is_integer) {
      return element_integers[Value::index];
    } else {
      return element(Value::index);
    }
  }

  // Adds `amount(value, operand)` to the address, or the index, of each value that has one.
  template <class F>
  __device__ __forceinline__ void advance(F amount) {
    for_each_value<Program>([&](auto value) {
      using Value = decltype(value);
      if constexpr (Value::role == EXT_ELEMENT_UNIFORM || Value::role == EXT_GATHERED_INPUT) {
        indices[Value::index] += amount(value, params.operands[Value::index]);
      } else if constexpr (Value::role >= EXT_ELEMENT_INPUT || Value::role == EXT_ROW_INPUT ||
                           Value::role == EXT_ROW_OUTPUT) {
        addresses[Value::index] += amount(value, params.operands[Value::index]);
      }
    });
  }

  __device__ __forceinline__ void go_to_tensor_starts() {
#pragma unroll
    for (int k = 0; k < Program::count; k++)
      addresses[k] = static_cast<char *>(params.operands[k].data), indices[k] = 0;
    origin = 0;
  }

  // For an aligned kernel: the bytes from a tensor's start to a piece of a row. The second and
  // third dims of the rows are the grid's y and z.
  template <class Value>
  __device__ __forceinline__ uint64_t offset_of_piece(Value, uint32_t row, uint32_t piece) const {
    const operand &tensor = params.operands[Value::index];
    uint32_t units = Value::role >= EXT_ELEMENT_INPUT ? piece * tensor.piece_step : 0;
    if (!Value::is_column)
      units += row * tensor.strides32[0] + blockIdx.y * tensor.strides32[1] +
               blockIdx.z * tensor.strides32[2];
    return uint64_t{units} * tensor.unit;
  }

  // For an aligned kernel: points every value at that piece.
  __device__ __forceinline__ void locate_piece(uint32_t row, uint32_t piece) {
    go_to_tensor_starts();
    origin = piece * Program::piece_size;
    advance([&](auto value, const operand &) { return offset_of_piece(value, row, piece); });
  }

  // For the general kernel: points every value at column 0 of a row.
  __device__ __forceinline__ void locate_row(uint32_t segment, int64_t row) {
    go_to_tensor_starts();
    advance([&](auto value, const operand &tensor) {
      return value.is_column ? 0 : row * tensor.strides[0];
    });
#pragma unroll 1
    for (int d = 1; d < params.ndim; d++) {
      const uint32_t outer = segment / uint32_t(params.shape[d]),
                     inner = segment - outer * uint32_t(params.shape[d]);
      advance([&](auto value, const operand &tensor) {
        return value.is_column ? 0 : inner * tensor.strides[d];
      });
      segment = outer;
    }
  }

  __device__ __forceinline__ void advance_columns(int64_t columns) {
    origin += columns;
    advance([&](auto value, const operand &tensor) {
      return value.role >= EXT_ELEMENT_INPUT ? columns * tensor.step : 0;
    });
  }

  __device__ __forceinline__ void go_to_next_row() {
    advance([&](auto value, const operand &tensor) {
      return value.is_column ? 0 : tensor.row_advance;
    });
  }

  // For EXT_ENTRY: column `t` of the row, read straight from its tensor.
  template <int Index>
  __device__ typename value_traits<Program, Index>::stage_type entry(int64_t t) const {
    using Value = value_traits<Program, Index>;
    const operand &tensor = params.operands[Index];
    const int64_t ahead = (t - origin) * tensor.step;
    if (!has_row || uint64_t(t) >= uint64_t(params.width)) return 0;
    if constexpr (Value::role == EXT_ELEMENT_UNIFORM) {
      return generate_uniform(seed_of(tensor), indices[Index] + ahead, Value::entry);
    } else {
      return unpack<Value>(broadcast<typename Value::element, 1>(tensor, addresses[Index] + ahead),
                           0);
    }
  }

  __device__ void check_index(int k, bool is_used, int64_t t) const {
    if (has_row && is_used && uint64_t(t) >= uint64_t(params.width))
      report(params.sink, {{int64_t(params.operands[k].bits), t, params.width}});
  }
};

}  // namespace ext::rows

#endif
