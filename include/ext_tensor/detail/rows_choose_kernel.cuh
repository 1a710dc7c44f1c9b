// Internal: the entry point of a compiled program on the GPU. It picks the variant of the kernel
// that suits a call's rows (see kernel_variant), fills in its params, and launches it.
#ifndef EXT_TENSOR_DETAIL_ROWS_CHOOSE_KERNEL_CUH
#define EXT_TENSOR_DETAIL_ROWS_CHOOSE_KERNEL_CUH

#include <ext_tensor/detail/rows_kernel.cuh>
#include <ext_tensor/detail/rows_launch.cuh>

namespace ext::rows {

// Operand `k`, converted to bytes, for pieces of N elements. Clears `is_aligned` if an aligned
// kernel can't take it.
inline operand operand_of(const ext_row_plan &plan, int k, ext_row_role role, int N,
                          bool &is_aligned) {
  const ext_row_operand &given = plan.operands[k];
  const int size =
      role == EXT_ELEMENT_UNIFORM || role == EXT_GATHERED_INPUT ? 1 : size_of(given.dtype);
  const char *origin = static_cast<const char *>(given.data);
  const char *row_end = origin + plan.width * size;
  operand tensor{given, 0, origin, row_end, given.data != nullptr, given.step == 0};
  tensor.step *= size;
  const int64_t unit = tensor.step ? tensor.step * N : size;
  int64_t units = tensor.step ? plan.width / N : 0;  // that the whole tensor covers
  bool fits = unit <= UINT32_MAX &&
              (role == EXT_ELEMENT_UNIFORM || reinterpret_cast<uintptr_t>(origin) % unit == 0);
  for (int d = 0; d < plan.ndim; d++) {
    tensor.strides[d] *= size;
    (tensor.strides[d] < 0 ? tensor.lowest : tensor.highest) +=
        (plan.shape[d] - 1) * tensor.strides[d];
    fits &= tensor.strides[d] >= 0 && tensor.strides[d] % unit == 0;
    units += (plan.shape[d] - 1) * (tensor.strides[d] / unit);
    if (d < 3) tensor.strides32[d] = tensor.strides[d] / unit;
  }
  tensor.unit = unit;
  tensor.piece_step = tensor.step != 0;
  is_aligned &=
      tensor.sums || (fits && units <= UINT32_MAX &&
                      !(role == EXT_COLUMN_INPUT && tensor.is_present && tensor.is_broadcast));
  return tensor;
}

// Whether rows are whole pieces of N elements, and the shape fits an aligned kernel's ints and
// grid.
inline bool suits_aligned_kernel(const ext_row_plan &plan, int N) {
  constexpr int64_t most = 1 << 30, most_outer = 65535;  // the second is CUDA's, for y and z
  bool fits = plan.width % N == 0 && plan.width <= most && plan.shape[0] <= most && plan.ndim <= 3;
  for (int d = 1; d < plan.ndim; d++) fits &= plan.shape[d] <= most_outer;
  return fits;
}

// The value whose packs the general kernel should align: an output if there is one, as misaligned
// stores cost more than misaligned loads.
inline int value_to_align(const ext_row_plan &plan, const ext_row_value *values, int count) {
  int aligned_value = -1;
  for (int k = 0; k < count; k++) {
    if (plan.operands[k].step == 0 || plan.operands[k].sums) continue;
    if (values[k].role >= EXT_ELEMENT_OUTPUT) return k;
    if (values[k].role == EXT_ELEMENT_INPUT && aligned_value < 0) aligned_value = k;
  }
  return aligned_value;
}

template <class Program, bool Aligned, bool SumsColumns>
launcher launcher_of(const ext_row_plan &plan, bool has_sums) {
  using variant = kernel_variant<Program, Aligned, SumsColumns>;
  const kernel_traits described = {
      reinterpret_cast<const void *>(row_kernel<Program, Aligned, SumsColumns>),
      Program::pack_size,
      variant::packs_per_lane,
      Program::team_size,
      variant::usual_tiles,
      variant::max_lanes,
      variant::registers,
      sizeof(typename Program::real),
      Program::count,
      Program::pass_count,
      Program::reduction_count,
      Program::reducing_passes,
      Aligned,
      Program::summary.stores_elements,
      SumsColumns,
      variant::takes_tiles,
      variant::splits_launches};
  return {plan, described, has_sums};
}

// Sets the operands, for pieces of that many elements. False if an aligned kernel can't take them.
template <class Program>
bool set_operands(const ext_row_plan &plan, int piece, kernel_params<Program> &params) {
  bool is_aligned = suits_aligned_kernel(plan, piece);
  for (int k = 0; k < Program::count; k++) {
    const ext_row_role role = Program::definition::values[k].role;
    params.operands[k] = operand_of(plan, k, role, piece, is_aligned);
    if (Program::gathers && role == EXT_COLUMN_INPUT) is_aligned &= params.operands[k].is_present;
  }
  return is_aligned;
}

// For a program with no gather. Each variant takes nvcc time to compile, so there is only one
// general kernel, for calls with sums and without, and doubles get no other.
template <class Program>
launcher choose_kernel(const ext_row_plan &plan, kernel_params<Program> &params) {
  constexpr bool may_sum = Program::sum_count > 0;
  const bool is_aligned = set_operands(plan, Program::pack_size, params);
  bool has_sums = false;
  for (const operand &tensor : params.operands) has_sums |= tensor.sums;
  if constexpr (Program::pack_size > 1) {
    if (is_aligned) {
      const launcher aligned =
          has_sums ? launcher_of<Program, true, may_sum>(plan, has_sums)
                   : launcher_of<Program, true, Program::always_sums>(plan, has_sums);
      if (aligned.suits_kernel()) return aligned;
    }
  }
  return launcher_of<Program, false, may_sum>(plan, has_sums);
}

template <class Program, int Piece, int Pieces, int Team, int Packs>
launcher team_launcher(const ext_row_plan &plan) {
  using laid_out = with_gather_layout<Program, Piece, Pieces, Team, Packs>;
  return launcher_of<laid_out, true, false>(plan, false);
}

// A gather loads even the packs that lie past the row's end. So it has kernels for two numbers of
// packs, and takes the larger only if that has less than 7/8 of the other's capacity for this row.
template <class Program, int Piece, int Pieces, int Team>
launcher best_team_launcher(const ext_row_plan &plan) {
  constexpr int few = Program::pack_size > 1 ? 3 : 2;
  const launcher small = team_launcher<Program, Piece, Pieces, Team, few>(plan);
  const launcher large = team_launcher<Program, Piece, Pieces, Team, few + 1>(plan);
  return large.capacity_in_packs() * 7 < small.capacity_in_packs() * 8 ? large : small;
}

// For a program with a gather. It tries the longest pieces first, and takes the first size to which
// everything is aligned: whole packs, pairs of 16-bit floats, or elements. Small pieces fill a
// cache line only if a whole warp lies side by side, so those get a small team only in narrow rows.
template <class Program, int Piece = Program::pack_size>
launcher choose_gather_kernel(const ext_row_plan &plan, kernel_params<Program> &params) {
  constexpr int pieces = Piece == Program::pack_size && Piece > 1 ? 1 : 4;  // in a pack
  constexpr int small_team = row_ids::max_rows, warp = 32, narrow_row = 192 * Piece;
  const bool holds_a_pack = plan.width >= (pieces > 1 ? pieces * small_team : 1) * Piece;
  if (set_operands(plan, Piece, params) && set_32_bit_fields(params.gather, Piece) &&
      holds_a_pack) {
    const launcher aligned = [&] {
      if constexpr (pieces == 1) {
        return best_team_launcher<Program, Piece, 1, small_team>(plan);
      } else if (plan.width <= narrow_row) {
        return team_launcher<Program, Piece, pieces, small_team, (Program::pack_size > 1 ? 4 : 2)>(
            plan);
      } else {
        return best_team_launcher<Program, Piece, pieces, warp>(plan);
      }
    }();
    if (aligned.suits_kernel()) return aligned;
  }
  if constexpr (Piece > 1) {
    return choose_gather_kernel<Program, (Piece > 4 ? 2 : 1)>(plan, params);
  } else {
    return launcher_of<with_gather_layout<Program, 1, 1, 0, 0>, false, false>(plan, false);
  }
}

// The `launch` of an ext_row_kernel.
template <class Program>
ext_status launch(const ext_row_plan *plan) {
  kernel_params<Program> params{};
  launcher chosen = [&] {
    if constexpr (Program::gathers) {
      static_cast<ext_gather &>(params.gather) = *plan->gather;
      return choose_gather_kernel(*plan, params);
    } else {
      return choose_kernel(*plan, params);
    }
  }();
  static_cast<grid_layout &>(params) = chosen.lay_out_grid();
  params.sink = plan->sink;
  params.aligned_value = value_to_align(*plan, Program::definition::values, Program::count);
  for (int k = 0; k < Program::count; k++) {
    operand &tensor = params.operands[k];
    tensor.row_advance = params.row_step * tensor.strides[0];
    tensor.changes_with_row = tensor.row_advance != 0;
    tensor.highest -= chosen.thread_extent() * size_of(tensor.dtype);
    if (!tensor.sums) continue;
    const int64_t columns = tensor.step ? plan->width : params.parts;
    tensor.data = plan->partial_sums(plan, k, params.chunks, columns);
    if (!tensor.data) return ext_last_status();
  }
  return chosen.launch(params);
}

template <class Program>
constexpr ext_row_kernel kernel_of = {dtype_of<typename Program::real>, Program::dtypes,
                                      launch<Program>};

}  // namespace ext::rows

#endif
