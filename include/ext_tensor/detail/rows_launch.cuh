// Internal: chooses a row kernel and how its threads share the rows (see `geometry`), and launches
// it.
#ifndef EXT_TENSOR_DETAIL_ROWS_LAUNCH_CUH
#define EXT_TENSOR_DETAIL_ROWS_LAUNCH_CUH

#include <ext_tensor/detail/rows_kernel.cuh>

namespace ext::rows {

// All that a launch needs to know of its kernel, so that what follows is compiled once.
struct traits {
  const void *function;
  int N, K, max_lanes, registers, real_size, pass_count, reduction_count;
  uint32_t reducing_passes;
  bool is_plain, keeps_sums, takes_many_rows, takes_tiles, splits_launches;
};

class launcher {
 public:
  launcher(const ext_row_plan &plan, const traits &kernel, bool has_sums)
      : plan_(plan), kernel_(kernel), has_sums_(has_sums) {
    int device = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device);
    g_.width = plan.width;
    g_.ndim = plan.ndim;
    memcpy(g_.shape, plan.shape, sizeof g_.shape);
    g_.cluster = g_.tiles = g_.parts = 1;
    g_.short_width = plan.width;
    g_.short_rows = plan.shape[0];
    cut_rows();
    // Narrower rows leave enough warps to hide the wait, and a prefetch then only crowds the cache.
    g_.prefetches = lanes_ >= 32 && g_.tiles == 1 && !splits_launches();
  }

  bool suits_kernel() const { return kernel_.splits_launches || !splits_launches(); }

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

  // From a thread's first pack in a tile to the end of its last, in elements.
  int reach() const { return ((kernel_.K - 1) * lanes_ + 1) * kernel_.N; }

  // `args` is the start of the kernel's arguments.
  ext_status launch(geometry &args) const {
    if (plan_.segments > max_blocks / g_.parts / g_.chunks)
      return ext_fail(EXT_INVALID_ARGUMENT,
                      "its tensors are broadcast or sliced into too many pieces for one launch");
    cudaLaunchAttribute cluster;
    const unsigned second = plan_.ndim > 1 ? plan_.shape[1] : 1, third = plan_.segments / second;
    const dim3 grid = kernel_.is_plain ? dim3(g_.chunks * g_.parts, second, third)
                                       : dim3(plan_.segments * g_.chunks * g_.parts);
    const cudaLaunchConfig_t config = configuration(grid, cluster);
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
  static constexpr int registers_per_multiprocessor = 64 << 10;
  static constexpr int small_block = 128;   // threads; it holds on to few registers while it ends
  static constexpr int blocks_to_fill = 4;  // a multiprocessor
  static constexpr int max_cluster = 8;     // that every GPU with clusters takes
  static constexpr int max_shared_bytes = 48 << 10;    // that a kernel gets without asking
  static constexpr int64_t max_part_length = 1 << 22;  // which bounds the terms in a thread's sum
  static constexpr int64_t max_rows_in_sum = 1024;     // likewise
  static constexpr int64_t max_blocks = INT32_MAX;

  int64_t rows() const { return plan_.segments * plan_.shape[0]; }
  bool splits_launches() const { return kernel_.reducing_passes && int(g_.parts) != g_.cluster; }

  static int power_of_two_from(int64_t n) { return n > 1 ? 1 << (64 - __builtin_clzll(n - 1)) : 1; }

  bool has_clusters() const {
    cudaFuncAttributes attributes{};
    cudaFuncGetAttributes(&attributes, kernel_.function);
    const int64_t cells = 2 * max_cluster * (kernel_.max_lanes / 32) * kernel_.reduction_count;
    return attributes.ptxVersion >= 90 && cells * sizeof(cell) < max_shared_bytes;
  }

  // Sets the parts, and the fewest lanes and tiles that cover one.
  void cut_into(int64_t parts, int64_t packs, int most_lanes) {
    constexpr int line = 8;  // packs; parts start on a cache line where their row does
    const int64_t part_packs = parts > 1 ? ext_ceil_div(packs, parts * line) * line : packs;
    g_.parts = g_.cluster > 1 ? parts : ext_ceil_div(packs, part_packs);
    g_.part_length = part_packs * kernel_.N;
    g_.tiles = ext_ceil_div(part_packs, most_lanes * kernel_.K);
    const int64_t lanes = ext_ceil_div(part_packs, g_.tiles * kernel_.K);
    // Two lanes' packs make a sector, which is the least that memory moves, and four are quicker.
    const int64_t fewest = packs >= 16 ? 4 : ext_min(packs, 2);
    lanes_ = lanes > 32 || parts > 1 ? ext_ceil_div(lanes, 32) * 32
                                     : power_of_two_from(ext_max(lanes, fewest));
  }

  int64_t parts_of(int64_t packs, int lanes) const {
    return ext_ceil_div(packs, lanes * kernel_.K);
  }

  // The most lanes with which a block leaves room for another, to work while it waits.
  int lanes_for_two_blocks() const {
    return ext_min(registers_per_multiprocessor / 2 / kernel_.registers / 32 * 32,
                   kernel_.max_lanes);
  }

  void cut_rows() {
    const int64_t width = kernel_.pass_count ? plan_.width : 0;
    const int64_t packs =
        ext_max(ext_ceil_div(width + (kernel_.is_plain ? 0 : kernel_.N - 1), kernel_.N), 1);
    if (!kernel_.reducing_passes) {  // two tiles halve the cost of reading a row's own values
      cut_into(parts_of(packs, small_block * (kernel_.takes_tiles ? 2 : 1)), packs, small_block);
    } else if (parts_of(packs, lanes_for_two_blocks()) == 1) {
      cut_into(1, packs, kernel_.max_lanes);
    } else {
      cut_wide_rows(packs);
    }
  }

  // For rows with reductions that are too much for one block. Several share each: so that it stays
  // in registers if it is read again, and otherwise only if there are too few rows to fill the GPU.
  void cut_wide_rows(int64_t packs) {
    const bool rereads = kernel_.pass_count > 1 || kernel_.keeps_sums;
    const bool suits_small = kernel_.is_plain ? kernel_.K == 8 && rereads && !kernel_.keeps_sums
                                              : !rereads && rows() >= 8 * multiprocessors_;
    const int most = kernel_.max_lanes, usual = suits_small ? small_block : 2 * small_block;
    const int64_t to_fill =
        ext_min(ext_ceil_div(blocks_to_fill * multiprocessors_, rows()), parts_of(packs, usual));
    const int64_t to_hold = parts_of(packs, ext_min(usual, lanes_for_two_blocks()));
    const int64_t fewest = ext_ceil_div(plan_.width, max_part_length);
    const int cluster =
        ext_min(power_of_two_from(ext_max(rereads ? to_hold : to_fill, fewest)), max_cluster);

    // A cluster that fills a quarter of the GPU still beats a launch for each pass.
    const bool holds = parts_of(packs, most) <= cluster;
    const bool is_enough = kernel_.keeps_sums ? holds : to_fill <= 4 * cluster && fewest <= cluster;
    if (cluster > 1 && is_enough && has_clusters()) {
      g_.cluster = cluster;
      cut_into(cluster, packs,
               !rereads            ? usual
               : holds             ? most
               : to_fill > cluster ? lanes_for_two_blocks()
                                   : 2 * small_block);
    } else if (kernel_.keeps_sums || parts_of(packs, most) == 1) {
      cut_into(parts_of(packs, most), packs, most);
    } else {
      cut_into(ext_max(to_fill, fewest), packs, usual);
    }
  }

  void choose_groups() {
    // Larger blocks leave fewer partial sums, but two must still fit.
    const int threads = has_sums_ && kernel_.registers <= 128 ? 2 * small_block : small_block;
    const int per_warp = ext_max(32 / lanes_, 1);
    groups_ = g_.parts > 1 ? 1 : ext_max(threads / lanes_, 1);
    groups_ = ext_min(groups_, ext_ceil_div(plan_.shape[0], per_warp) * per_warp);
    const int cells = g_.cells > 1 ? 2 * groups_ * g_.cells * kernel_.reduction_count : 0;
    const int staged = groups_ * lanes_ * kernel_.K * kernel_.N * kernel_.real_size;
    const int shifts = ext_ceil_div(groups_, 4) * sizeof(int4);  // nvcc reads them four at a time
    shared_bytes_ = ext_max(cells * sizeof(cell), has_sums_ ? staged + shifts : 0);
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

  void choose_chunks() {
    const int64_t steps = ext_ceil_div(plan_.shape[0], groups_), others = plan_.segments * g_.parts;
    int64_t chunks = steps;
    if (has_sums_ || (kernel_.takes_many_rows && !kernel_.keeps_sums && g_.tiles == 1)) {
      // Only as many as run at once, as each pays to shift its weights, or leaves a row of sums.
      chunks = ext_max(resident_blocks() / others, ext_ceil_div(steps, max_rows_in_sum));
      // Rows that are a multiple of N apart have the same shift.
      const int unit = kernel_.is_plain ? 1 : kernel_.N / ext_min(kernel_.N, groups_ & -groups_);
      chunks = ext_min(ext_max(chunks / unit, 1) * unit, steps);
    }
    g_.chunks = ext_min(chunks, max_blocks + 1);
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
  const int size = role == EXT_ELEMENT_UNIFORM ? 1 : size_of(given.dtype);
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
  o.pack_step = o.step != 0;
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
traits traits_of() {
  using shape = variant<C, Plain, Sums>;
  return {reinterpret_cast<const void *>(kernel<C, Plain, Sums>),
          C::N,
          shape::K,
          shape::max_lanes,
          shape::registers,
          sizeof(typename C::real),
          C::pass_count,
          C::reduction_count,
          C::reducing_passes,
          Plain,
          Sums,
          shape::takes_many_rows,
          shape::takes_tiles,
          shape::splits_launches};
}

// Each kernel takes nvcc time, so the general one serves with sums and without, and alone for
// doubles.
template <class C>
launcher choose_kernel(const ext_row_plan &plan, bool is_plain, bool has_sums) {
  constexpr bool may_sum = C::sum_count > 0;
  if constexpr (C::N > 1) {
    if (is_plain) {
      const launcher plain(
          plan, has_sums ? traits_of<C, true, may_sum>() : traits_of<C, true, C::always_sums>(),
          has_sums);
      if (plain.suits_kernel()) return plain;
    }
  }
  return launcher(plan, traits_of<C, false, may_sum>(), has_sums);
}

template <class C>
ext_status launch(const ext_row_plan *plan) {
  arguments<C::count> args{};
  bool has_sums = false, is_plain = is_plain_shape(*plan, C::N);
  for (int k = 0; k < C::count; k++) {
    args.operands[k] = operand_of(*plan, k, C::program::values[k].role, C::N, is_plain);
    has_sums |= args.operands[k].sums;
  }
  launcher chosen = choose_kernel<C>(*plan, is_plain, has_sums);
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
