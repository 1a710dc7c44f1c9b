// Internal: chooses a row kernel, deals out the rows to its blocks (see `geometry`), and launches
// it.
#ifndef EXT_TENSOR_DETAIL_ROWS_LAUNCH_CUH
#define EXT_TENSOR_DETAIL_ROWS_LAUNCH_CUH

#include <ext_tensor/detail/rows_cut.cuh>
#include <ext_tensor/detail/rows_kernel.cuh>
#include <numeric>

namespace ext::rows {

inline int device_attribute(cudaDeviceAttr which) {
  int device = 0, value = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, which, device);
  return value;
}

class launcher {
 public:
  launcher(const ext_row_plan &plan, const traits &kernel, bool has_sums)
      : plan_(plan), kernel_(kernel), has_sums_(has_sums) {
    multiprocessors_ = device_attribute(cudaDevAttrMultiProcessorCount);
    g_.width = plan.width;
    g_.ndim = plan.ndim;
    memcpy(g_.shape, plan.shape, sizeof g_.shape);
    g_.short_width = plan.width;
    g_.short_rows = plan.shape[0];
    const cut chosen = cutter(kernel, rows(), plan.width, multiprocessors_).choose();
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
    if (plan_.gather) choose_list();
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
  static constexpr int64_t max_rows_in_sum = 1024;  // which bounds the terms in a thread's sum
  static constexpr int64_t max_blocks = INT32_MAX;
  static constexpr int max_list_bytes = 17 << 10;  // holds a warp's rows with the most tables

  int64_t rows() const { return plan_.segments * plan_.shape[0]; }
  bool splits_launches() const { return kernel_.reducing_passes && int(g_.parts) != g_.cluster; }

  int listed_row_bytes() const { return (1 + plan_.gather->count) * sizeof(listed); }

  void choose_groups() {
    // Larger blocks leave fewer partial sums, but two must still fit.
    const int threads = has_sums_ && kernel_.registers <= 128 ? 2 * small_block : small_block;
    const int per_warp = ext_max(32 / lanes_, 1);
    groups_ = g_.parts > 1 ? 1 : ext_max(threads / lanes_, 1);
    groups_ = ext_min(groups_, ext_ceil_div(plan_.shape[0], per_warp) * per_warp);
    if (plan_.gather)
      groups_ = ext_min(groups_, max_list_bytes / listed_row_bytes() / per_warp * per_warp);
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
    if (kernel_.is_plain || kernel_.gathers) return 1;
    int64_t strides = kernel_.N;
    for (int k = 0; k < kernel_.value_count; k++) {
      const ext_row_operand &o = plan_.operands[k];
      if (o.step != 0 && !o.sums) strides |= o.strides[0];
    }
    return kernel_.N / (strides & -strides);
  }

  // The fewest chunks with which a thread's rows are a multiple of `period` apart.
  int64_t chunks_for(int64_t period) const { return period / std::gcd<int64_t>(period, groups_); }

  void choose_chunks() {
    const int64_t steps = ext_ceil_div(plan_.shape[0], groups_), others = plan_.segments * g_.parts;
    int64_t chunks = steps;
    if (has_sums_ || plan_.gather) {
      // Only as many as run at once, as each leaves a row of sums, or makes a list.
      const int64_t wave = ext_max(resident_blocks() / others, 1);
      const int64_t most_steps =
          has_sums_ ? max_rows_in_sum : max_list_bytes / listed_row_bytes() / groups_;
      const int64_t fewest = ext_ceil_div(steps, most_steps);
      // A thread's rows must have the same shift, to keep its columns.
      int64_t unit = chunks_for(shift_period());
      chunks = has_sums_ ? ext_max(wave, fewest) : ext_ceil_div(fewest, wave) * wave;
      if (plan_.gather) {
        // If few blocks are lost by it, a group stays at one place in the sequences of a batch. The
        // row that it takes from a table of positions then stays in L1.
        const int64_t staying = chunks_for(plan_.gather->inner_size);
        if (chunks % staying < chunks / 8) unit = staying;
      }
      chunks = ext_max(chunks / unit, has_sums_ ? 1 : ext_ceil_div(fewest, unit)) * unit;
    }
    g_.chunks = ext_min(ext_min(chunks, steps), max_blocks + 1);
  }

  // Groups can take a block's rows in any order, unless other blocks share them.
  void choose_list() {
    const ext_gather &gather = *plan_.gather;
    const ext_gather_table &largest = gather.tables[gather.largest];
    const int64_t steps = ext_ceil_div(plan_.shape[0], g_.row_step);
    g_.listed_rows = steps * groups_;
    g_.list_at = shared_bytes_;
    shared_bytes_ += g_.listed_rows * listed_row_bytes();
    // Half of L2 is about what a table can count on.
    const int64_t table_bytes = largest.rows * gather.width * size_of(gather.dtype);
    g_.orders_rows =
        g_.parts == 1 && steps > 2 && table_bytes > device_attribute(cudaDevAttrL2CacheSize) / 2;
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

template <class C, bool Plain, bool Sums, int GatheredPacks = 3>
traits traits_of() {
  using shape = variant<C, Plain, Sums, GatheredPacks>;
  return {reinterpret_cast<const void *>(kernel<C, Plain, Sums, GatheredPacks>),
          C::N,
          shape::K,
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
          C::gathers,
          shape::takes_tiles,
          shape::splits_launches};
}

// A gather pays for the packs that it leaves idle. So it has a kernel of three and one of four.
template <class C, bool Plain, bool Sums>
launcher fitting_kernel(const ext_row_plan &plan, bool has_sums) {
  const launcher usual(plan, traits_of<C, Plain, Sums>(), has_sums);
  if constexpr (variant<C, Plain, Sums>::in_octets) {
    const launcher of_four(plan, traits_of<C, Plain, Sums, 4>(), has_sums);
    if ((!Plain || of_four.suits_kernel()) &&
        of_four.room_in_packs() * 7 < usual.room_in_packs() * 8)
      return of_four;
  }
  return usual;
}

// Each kernel takes nvcc time, so the general one serves with sums and without, and alone for
// doubles.
template <class C>
launcher choose_kernel(const ext_row_plan &plan, bool is_plain, bool has_sums) {
  constexpr bool may_sum = C::sum_count > 0;
  if constexpr (C::N > 1) {
    if (is_plain) {
      const launcher plain = has_sums ? fitting_kernel<C, true, may_sum>(plan, has_sums)
                                      : fitting_kernel<C, true, C::always_sums>(plan, has_sums);
      if (plain.suits_kernel()) return plain;
    }
  }
  return fitting_kernel<C, false, may_sum>(plan, has_sums);
}

template <class C>
ext_status launch(const ext_row_plan *plan) {
  arguments<C> args{};
  bool has_sums = false, is_plain = is_plain_shape(*plan, C::N);
  for (int k = 0; k < C::count; k++) {
    args.operands[k] = operand_of(*plan, k, C::program::values[k].role, C::N, is_plain);
    has_sums |= args.operands[k].sums;
    if (C::gathers && C::program::values[k].role == EXT_COLUMN_INPUT)
      is_plain &= args.operands[k].is_present;
  }
  if constexpr (C::gathers) {
    args.gather = *plan->gather;
    for (int k = 0; k < args.gather.count; k++) {
      const ext_gather_table &table = args.gather.tables[k];
      is_plain &= table.row_stride % C::N == 0 &&
                  pack<element_of<C::dtypes[C::facts.gathered]>, C::N>::is_aligned(table.data);
    }
  }
  launcher chosen = choose_kernel<C>(*plan, is_plain, has_sums);
  static_cast<geometry &>(args) = chosen.deal_rows();
  args.sink = plan->sink;
  args.leader = C::gathers ? -1 : leader_of(*plan, C::program::values, C::count);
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
