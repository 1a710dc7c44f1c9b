// Internal: chooses a row kernel, deals out the rows to its blocks (see `geometry`), and launches
// it.
#ifndef EXT_TENSOR_DETAIL_ROWS_LAUNCH_CUH
#define EXT_TENSOR_DETAIL_ROWS_LAUNCH_CUH

#include <ext_tensor/detail/rows_cut.cuh>
#include <ext_tensor/detail/rows_kernel.cuh>

namespace ext::rows {

inline gpu_size size_of_current_gpu() {
  int device = 0;
  gpu_size size = {1, 1};
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&size.multiprocessors, cudaDevAttrMultiProcessorCount, device);
  cudaDeviceGetAttribute(&size.threads_each, cudaDevAttrMaxThreadsPerMultiProcessor, device);
  return size;
}

class launcher {
 public:
  launcher(const ext_row_plan &plan, const traits &kernel, bool has_sums)
      : plan_(plan), kernel_(kernel), has_sums_(has_sums) {
    const gpu_size gpu = size_of_current_gpu();
    multiprocessors_ = gpu.multiprocessors;
    g_.width = plan.width;
    g_.ndim = plan.ndim;
    memcpy(g_.shape, plan.shape, sizeof g_.shape);
    g_.short_width = plan.width;
    g_.short_rows = plan.shape[0];
    const cut chosen = cutter(kernel, rows(), plan.width, gpu).choose();
    g_.parts = chosen.parts;
    g_.cluster = chosen.cluster;
    g_.part_length = chosen.part_length;
    g_.tiles = chosen.tiles;
    lanes_ = chosen.lanes;
    // Narrower rows leave enough warps to hide the wait, and a prefetch then only crowds the cache.
    g_.prefetches = lanes_ >= 32 && !splits_launches();
  }

  bool suits_kernel() const {
    return (kernel_.splits_launches || !splits_launches()) &&
           (kernel_.takes_tiles || g_.tiles == 1);
  }

  const geometry &deal_rows() {
    g_.warps = ext_ceil_div(lanes_, 32);
    g_.cells = g_.warps * g_.cluster;
    g_.cell_lanes = ext_min(power_of_two_from(g_.cells), 32);
    choose_groups();
    choose_chunks();
    g_.row_step = int64_t{g_.chunks} * groups_;
    g_.by_parts = ext_loop_divisor_of(g_.parts);
    g_.by_chunks = ext_loop_divisor_of(g_.chunks);
    return g_;
  }

  // The packs that a row's lanes could hold.
  int64_t room_in_packs() const { return int64_t{kernel_.K} * lanes_ * g_.parts * g_.tiles; }

  // From a thread's first pack in a tile to the end of its last, in elements.
  int reach() const { return ((kernel_.K - 1) * lanes_ + 1) * kernel_.N; }

  // `args` is the start of the kernel's arguments.
  ext_status launch(geometry &args) const {
    if (plan_.segments > max_blocks / g_.parts / g_.chunks)
      return ext_fail(EXT_INVALID_ARGUMENT,
                      "its tensors are broadcast or sliced into too many pieces for one launch");
    cudaLaunchAttribute attribute;
    const unsigned second = plan_.ndim > 1 ? plan_.shape[1] : 1, third = plan_.segments / second;
    const dim3 grid = kernel_.is_plain ? dim3(g_.chunks * g_.parts, second, third)
                                       : dim3(plan_.segments * g_.chunks * g_.parts);
    cudaLaunchConfig_t config = configuration(grid, attribute);
    if (plan_.overlaps_previous && kernel_.team && g_.cluster == 1)
      detail::launch_early(kernel_.function, config, attribute);
    void *argument = &args;
    if (!splits_launches()) {
      args.only_pass = -1;
      args.loaded_first = g_.tiles > 1 ? 1 : ~0U;
      cudaLaunchKernelExC(&config, kernel_.function, &argument);
      return EXT_OK;
    }
    const size_t cells = rows() * kernel_.reduction_count * g_.parts;
    args.totals = static_cast<cell *>(ext_scratch(plan_.call, cells * sizeof(cell)));
    if (!args.totals) return ext_last_status();
    const int last = kernel_.pass_count - !(kernel_.reducing_passes >> (kernel_.pass_count - 1));
    for (args.only_pass = 0; args.only_pass <= last; args.only_pass++) {
      args.loaded_first = 1U << args.only_pass;
      cudaLaunchKernelExC(&config, kernel_.function, &argument);
    }
    return EXT_OK;
  }

 private:
  static constexpr int64_t max_rows_in_sum = 1024;  // which bounds the terms in a thread's sum
  static constexpr int64_t max_blocks = INT32_MAX;

  int64_t rows() const { return plan_.segments * plan_.shape[0]; }
  bool splits_launches() const { return kernel_.reducing_passes && int(g_.parts) != g_.cluster; }

  void choose_groups() {
    // Larger blocks leave fewer partial sums, but two must still fit.
    const int threads = has_sums_ && kernel_.registers <= 128 ? 2 * small_block : small_block;
    const int per_warp = ext_max(32 / lanes_, 1);
    groups_ = g_.parts > 1 ? 1 : ext_max(threads / lanes_, 1);
    groups_ = ext_min(groups_, ext_ceil_div(plan_.shape[0], per_warp) * per_warp);
    const int totals = g_.cells > 1 ? kernel_.cell_bytes(groups_ * g_.cells) : 0;
    const int staged = groups_ * lanes_ * kernel_.K * kernel_.N * kernel_.real_size;
    const int shifts = ext_ceil_div(groups_, 4) * sizeof(int4);  // nvcc reads them four at a time
    shared_bytes_ = ext_max(totals, has_sums_ ? staged + shifts : 0);
  }

  cudaLaunchConfig_t configuration(dim3 grid, cudaLaunchAttribute &cluster) const {
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {unsigned(g_.cluster), 1, 1};
    return {grid,     dim3(lanes_, groups_), shared_bytes_, static_cast<cudaStream_t>(plan_.stream),
            &cluster, g_.cluster > 1};
  }

  int64_t resident_blocks() const {
    int count = 0;
    if (g_.cluster == 1) {
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel_.function, lanes_ * groups_,
                                                    shared_bytes_);
      return int64_t{count} * multiprocessors_;
    }
    cudaLaunchAttribute cluster;
    const cudaLaunchConfig_t config = configuration(g_.cluster, cluster);
    cudaOccupancyMaxActiveClusters(&count, kernel_.function, &config);
    return int64_t{count} * g_.cluster;
  }

  // Rows that are a multiple of this many apart are aligned alike, in every tensor.
  int shift_period() const {
    if (kernel_.is_plain) return 1;
    int64_t strides = kernel_.N;
    for (int k = 0; k < kernel_.value_count; k++) {
      const ext_row_operand &o = plan_.operands[k];
      if (o.step != 0 && !o.sums) strides |= o.strides[0];
    }
    return kernel_.N / (strides & -strides);
  }

  void choose_chunks() {
    const int64_t steps = ext_ceil_div(plan_.shape[0], groups_), others = plan_.segments * g_.parts;
    int64_t chunks = steps;
    if (has_sums_) {
      // Only as many as run at once, as each leaves a row of sums.
      chunks = ext_max(resident_blocks() / others, ext_ceil_div(steps, max_rows_in_sum));
      // A thread's rows must have the same shift, to keep its columns.
      const int period = shift_period(), unit = period / ext_min(period, groups_ & -groups_);
      chunks = ext_max(chunks / unit, 1) * unit;
    } else if (kernel_.team) {
      // Whole waves of blocks, so that they end together.
      const int64_t wave = ext_max(resident_blocks() / others, 1);
      chunks = ext_ceil_div(steps, wave * early_ids::most_rows) * wave;
    }
    g_.chunks = ext_min(ext_min(chunks, steps), max_blocks + 1);
  }

  const ext_row_plan &plan_;
  traits kernel_;
  bool has_sums_;
  geometry g_{};
  int multiprocessors_ = 1, lanes_ = 1, groups_ = 1;
  size_t shared_bytes_ = 0;
};

// The operand in bytes. Sets `is_plain` to false if a plain kernel can't take it.
inline operand operand_of(const ext_row_plan &plan, int k, ext_row_role role, int N,
                          bool &is_plain) {
  const ext_row_operand &given = plan.operands[k];
  const int size =
      role == EXT_ELEMENT_UNIFORM || role == EXT_GATHERED_INPUT ? 1 : size_of(given.dtype);
  const char *origin = static_cast<const char *>(given.data);
  operand o{given, 0, origin, origin + plan.width * size, given.data != nullptr, given.step == 0};
  o.step *= size;
  const int64_t unit = o.step ? o.step * N : size;
  int64_t units = o.step ? plan.width / N : 0;
  bool fits = unit <= UINT32_MAX &&
              (role == EXT_ELEMENT_UNIFORM || reinterpret_cast<uintptr_t>(origin) % unit == 0);
  for (int d = 0; d < plan.ndim; d++) {
    o.strides[d] *= size;
    (o.strides[d] < 0 ? o.lowest : o.highest) += (plan.shape[d] - 1) * o.strides[d];
    fits &= o.strides[d] >= 0 && o.strides[d] % unit == 0;
    units += (plan.shape[d] - 1) * (o.strides[d] / unit);
    if (d < 3) o.short_strides[d] = o.strides[d] / unit;
  }
  o.unit = unit;
  o.piece_step = o.step != 0;
  is_plain &= o.sums || (fits && units <= UINT32_MAX &&
                         !(role == EXT_COLUMN_INPUT && o.is_present && o.is_spread));
  return o;
}

// Whether a plain kernel's ints and grid hold the shape.
inline bool is_plain_shape(const ext_row_plan &plan, int N) {
  constexpr int64_t most = 1 << 30, most_outer = 65535;
  bool fits = plan.width % N == 0 && plan.width <= most && plan.shape[0] <= most && plan.ndim <= 3;
  for (int d = 1; d < plan.ndim; d++) fits &= plan.shape[d] <= most_outer;
  return fits;
}

// The value in which to align the packs: an output if there is one, as its misaligned packs cost
// most.
inline int leader_of(const ext_row_plan &plan, const ext_row_value *values, int count) {
  int leader = -1;
  for (int k = 0; k < count; k++) {
    if (plan.operands[k].step == 0 || plan.operands[k].sums) continue;
    if (values[k].role >= EXT_ELEMENT_OUTPUT) return k;
    if (values[k].role == EXT_ELEMENT_INPUT && leader < 0) leader = k;
  }
  return leader;
}

template <class C, bool Plain, bool Sums>
launcher launcher_of(const ext_row_plan &plan, bool has_sums) {
  using shape = variant<C, Plain, Sums>;
  const traits described = {reinterpret_cast<const void *>(kernel<C, Plain, Sums>),
                            C::N,
                            shape::K,
                            C::team,
                            shape::usual_tiles,
                            shape::max_lanes,
                            shape::registers,
                            sizeof(typename C::real),
                            C::count,
                            C::pass_count,
                            C::reduction_count,
                            C::reducing_passes,
                            Plain,
                            C::facts.stores_elements,
                            Sums,
                            shape::takes_tiles,
                            shape::splits_launches};
  return {plan, described, has_sums};
}

// Sets the operands, for pieces of that many elements. False if a plain kernel can't take them.
template <class C>
bool set_operands(const ext_row_plan &plan, int piece, arguments<C> &args) {
  bool is_plain = is_plain_shape(plan, piece);
  for (int k = 0; k < C::count; k++) {
    const ext_row_role role = C::program::values[k].role;
    args.operands[k] = operand_of(plan, k, role, piece, is_plain);
    if (C::gathers && role == EXT_COLUMN_INPUT) is_plain &= args.operands[k].is_present;
  }
  return is_plain;
}

// Each kernel takes nvcc time, so the general one serves with sums and without, and alone for
// doubles.
template <class C>
launcher choose_kernel(const ext_row_plan &plan, arguments<C> &args) {
  constexpr bool may_sum = C::sum_count > 0;
  const bool is_plain = set_operands(plan, C::N, args);
  bool has_sums = false;
  for (const operand &o : args.operands) has_sums |= o.sums;
  if constexpr (C::N > 1) {
    if (is_plain) {
      const launcher plain = has_sums ? launcher_of<C, true, may_sum>(plan, has_sums)
                                      : launcher_of<C, true, C::always_sums>(plan, has_sums);
      if (plain.suits_kernel()) return plain;
    }
  }
  return launcher_of<C, false, may_sum>(plan, has_sums);
}

template <class C, int Piece, int Pieces, int Team, int Packs>
launcher team_launcher(const ext_row_plan &plan) {
  return launcher_of<in_teams<C, Piece, Pieces, Team, Packs>, true, false>(plan, false);
}

// A gather pays for the packs that it leaves idle, so it has kernels of two sizes.
template <class C, int Piece, int Pieces, int Team>
launcher fitting_team(const ext_row_plan &plan) {
  constexpr int few = C::N > 1 ? 3 : 2;
  const launcher small = team_launcher<C, Piece, Pieces, Team, few>(plan);
  const launcher large = team_launcher<C, Piece, Pieces, Team, few + 1>(plan);
  return large.room_in_packs() * 7 < small.room_in_packs() * 8 ? large : small;
}

// It takes the longest pieces that are all aligned: whole packs, pairs of halves, or elements.
// Small pieces fill a cache line only if a whole warp lies side by side, so only narrow rows of
// those get a small team.
template <class C, int Piece = C::N>
launcher choose_gather_kernel(const ext_row_plan &plan, arguments<C> &args) {
  constexpr int pieces = Piece == C::N && Piece > 1 ? 1 : 4;  // in a pack
  constexpr int small_team = early_ids::most_rows, warp = 32, narrow_row = 192 * Piece;
  const bool holds_a_pack = plan.width >= (pieces > 1 ? pieces * small_team : 1) * Piece;
  if (set_operands(plan, Piece, args) && shorten(args.gather, Piece) && holds_a_pack) {
    const launcher plain = [&] {
      if constexpr (pieces == 1) {
        return fitting_team<C, Piece, 1, small_team>(plan);
      } else if (plan.width <= narrow_row) {
        return team_launcher<C, Piece, pieces, small_team, (C::N > 1 ? 4 : 2)>(plan);
      } else {
        return fitting_team<C, Piece, pieces, warp>(plan);
      }
    }();
    if (plain.suits_kernel()) return plain;
  }
  if constexpr (Piece > 1) {
    return choose_gather_kernel<C, (Piece > 4 ? 2 : 1)>(plan, args);
  } else {
    return launcher_of<in_teams<C, 1, 1, 0, 0>, false, false>(plan, false);
  }
}

template <class C>
ext_status launch(const ext_row_plan *plan) {
  arguments<C> args{};
  launcher chosen = [&] {
    if constexpr (C::gathers) {
      static_cast<ext_gather &>(args.gather) = *plan->gather;
      return choose_gather_kernel(*plan, args);
    } else {
      return choose_kernel(*plan, args);
    }
  }();
  static_cast<geometry &>(args) = chosen.deal_rows();
  args.sink = plan->sink;
  args.leader = leader_of(*plan, C::program::values, C::count);
  for (int k = 0; k < C::count; k++) {
    operand &o = args.operands[k];
    o.jump = args.row_step * o.strides[0];
    o.moves = o.jump != 0;
    o.highest -= chosen.reach() * size_of(o.dtype);
    if (o.sums &&
        !(o.data = plan->partial_sums(plan, k, args.chunks, o.step ? plan->width : args.parts)))
      return ext_last_status();
  }
  return chosen.launch(args);
}

template <class C>
constexpr ext_row_kernel kernel_of = {dtype_of<typename C::real>, C::dtypes, launch<C>};

}  // namespace ext::rows

#endif
