// Internal: chooses how a row kernel's threads share the rows (see `geometry`), and launches it.
#ifndef EXT_TENSOR_DETAIL_ROWS_LAUNCH_CUH
#define EXT_TENSOR_DETAIL_ROWS_LAUNCH_CUH

#include <stdlib.h>

#include <ext_tensor/detail/rows_kernel.cuh>

namespace ext::rows {

inline int tuned(const char *name, int usual) {
  const char *given = getenv(name);
  return given ? atoi(given) : usual;
}

// All that a launch needs to know of its kernel, so that what follows is compiled once.
struct traits {
  const void *function;
  int N, K, real_size, pass_count, reduction_count;
  uint32_t reducing_passes;
  bool is_aligned, keeps_sums;
};

class launcher {
 public:
  launcher(const ext_row_plan &plan, const traits &kernel, bool has_sums, geometry &g)
      : plan_(plan), kernel_(kernel), has_sums_(has_sums), g_(g) {
    int device = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device);
    g.width = plan.width;
    g.segment_rows = plan.segment_rows;
    g.ndim = plan.ndim;
    memcpy(g.shape, plan.shape, sizeof g.shape);
    g.cluster = g.tiles = g.parts = 1;
    g.prefetch = tuned(kernel.keeps_sums ? "T_PREFETCH_S" : "T_PREFETCH", 1);
    cut_rows();
    g.warps = ext_ceil_div(lanes_, 32);
    choose_groups();
    choose_chunks();
    g.by_parts = ext_loop_divisor_of(g.parts);
    g.by_chunks = ext_loop_divisor_of(g.chunks);
  }

  // `args` holds the geometry.
  ext_status launch(void *args) {
    if (!kernel_.reducing_passes || int(g_.parts) == g_.cluster) {
      g_.only_pass = -1;
      g_.loaded_first = g_.tiles > 1 ? 1 : ~0U;
      return launch_all_rows(args);
    }
    const size_t cells = rows() * kernel_.reduction_count * g_.parts;
    g_.totals = static_cast<cell *>(ext_scratch(plan_.call, cells * sizeof(cell)));
    if (!g_.totals) return ext_last_status();
    const int last = kernel_.pass_count - !(kernel_.reducing_passes >> (kernel_.pass_count - 1));
    for (g_.only_pass = 0; g_.only_pass <= last; g_.only_pass++) {
      g_.loaded_first = 1U << g_.only_pass;
      EXT_TRY(launch_all_rows(args));
    }
    return EXT_OK;
  }

 private:
  static constexpr int max_cluster = 8;                // that every GPU with clusters takes
  static constexpr int max_shared_bytes = 48 << 10;    // that a kernel gets without asking
  static constexpr int64_t max_part_length = 1 << 22;  // which bounds the terms in a thread's sum
  static constexpr int64_t max_rows_in_sum = 1024;     // likewise
  static constexpr int64_t max_blocks = INT32_MAX;

  int64_t rows() const { return plan_.segments * plan_.segment_rows; }

  static int power_of_two_from(int64_t n) { return n > 1 ? 1 << (64 - __builtin_clzll(n - 1)) : 1; }

  bool has_clusters() const {
    cudaFuncAttributes attributes{};
    cudaFuncGetAttributes(&attributes, kernel_.function);
    const int64_t cells = 2 * max_cluster * (max_threads / 32) * kernel_.reduction_count;
    return attributes.ptxVersion >= 90 && cells * sizeof(cell) <= max_shared_bytes;
  }

  // Sets the parts, and the fewest lanes and tiles that cover one.
  void cut_into(int64_t parts, int64_t packs, int most_lanes) {
    constexpr int line = 8;  // packs; parts start on a cache line where their row does
    const int64_t part_packs = parts > 1 ? ext_ceil_div(packs, parts * line) * line : packs;
    g_.parts = g_.cluster > 1 ? parts : ext_ceil_div(packs, part_packs);
    g_.part_length = part_packs * kernel_.N;
    g_.tiles = ext_ceil_div(part_packs, most_lanes * kernel_.K);
    const int64_t lanes = ext_ceil_div(part_packs, g_.tiles * kernel_.K);
    // Two lanes' packs make a sector, which is the least that memory moves.
    lanes_ = lanes > 32
                 ? ext_ceil_div(lanes, 32) * 32
                 : power_of_two_from(ext_max(lanes, ext_min(packs, tuned("T_MIN_LANES", 2))));
  }

  void cut_rows() {
    const int64_t width = kernel_.pass_count ? plan_.width : 0;
    const int64_t packs =
        ext_max(ext_ceil_div(width + (kernel_.is_aligned ? 0 : kernel_.N - 1), kernel_.N), 1);
    const auto parts_for = [&](int lanes) { return ext_ceil_div(packs, lanes * kernel_.K); };
    const int free_lanes = tuned(has_sums_ ? "T_FREE_LANES_S" : "T_FREE_LANES", 256);
    if (!kernel_.reducing_passes) return cut_into(parts_for(free_lanes), packs, free_lanes);
    if (parts_for(tuned("T_ONE_BLOCK", max_threads)) == 1) return cut_into(1, packs, max_threads);

    // With one pass there is no need to hold a row, so it is shared only to fill the GPU.
    const int wide_lanes = tuned("T_WIDE_LANES", 256);
    const bool holds_row = kernel_.pass_count > 1 || kernel_.keeps_sums;
    const int64_t to_fill =
        ext_min(ext_ceil_div(tuned("T_FILL", 4) * multiprocessors_, rows()), parts_for(wide_lanes));
    const int64_t wanted =
        ext_max(holds_row ? parts_for(wide_lanes) : to_fill, ext_ceil_div(width, max_part_length));
    const int most = tuned("T_CLUSTER", max_cluster);
    const int cluster = ext_min(power_of_two_from(wanted), most);
    const bool is_enough = kernel_.keeps_sums ? parts_for(max_threads) <= cluster
                                              : to_fill <= tuned("T_ENOUGH", 4) * cluster &&
                                                    width <= cluster * max_part_length;
    if (wanted > 1 && is_enough && has_clusters()) {
      g_.cluster = cluster;
      return cut_into(cluster, packs, holds_row ? max_threads : wide_lanes);
    }
    if (kernel_.keeps_sums) return cut_into(parts_for(max_threads), packs, max_threads);
    cut_into(ext_max(to_fill, ext_ceil_div(width, max_part_length)), packs, wide_lanes);
  }

  void choose_groups() {
    const int threads = has_sums_ ? tuned("T_THREADS_S", max_threads) : tuned("T_THREADS", 128);
    const int per_warp = ext_max(32 / lanes_, 1);
    groups_ = g_.parts > 1 ? 1 : ext_max(threads / lanes_, 1);
    groups_ = ext_min(groups_, ext_ceil_div(plan_.segment_rows, per_warp) * per_warp);
    const int cells =
        g_.warps > 1 ? 2 * groups_ * g_.warps * g_.cluster * kernel_.reduction_count : 0;
    const int staged = groups_ * (lanes_ * kernel_.K * kernel_.N * kernel_.real_size + sizeof(int));
    shared_bytes_ = ext_max(cells * sizeof(cell), has_sums_ ? staged : 0);
  }

  cudaLaunchConfig_t configuration(int64_t blocks, cudaLaunchAttribute &cluster) const {
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {unsigned(g_.cluster), 1, 1};
    return {dim3(blocks),  dim3(lanes_, groups_),
            shared_bytes_, static_cast<cudaStream_t>(plan_.stream),
            &cluster,      g_.cluster > 1};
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

  // Each chunk leaves a row of partial sums, so there are only as many as run at once.
  void choose_chunks() {
    const int64_t steps = ext_ceil_div(plan_.segment_rows, groups_);
    int64_t chunks = steps;
    if (has_sums_) {
      chunks = ext_max(resident_blocks() / (plan_.segments * g_.parts),
                       ext_ceil_div(steps, max_rows_in_sum));
      // Rows that are a multiple of N apart have the same shift.
      const int unit = kernel_.is_aligned ? 1 : kernel_.N / ext_min(kernel_.N, groups_ & -groups_);
      chunks = ext_max(chunks / unit, 1) * unit;
    }
    g_.chunks =
        ext_min(ext_min(chunks, steps), ext_max(max_blocks / (plan_.segments * g_.parts), 1));
  }

  ext_status launch_all_rows(void *args) const {
    const int64_t blocks = plan_.segments * g_.chunks * g_.parts;
    if (blocks > max_blocks)
      return ext_fail(EXT_INVALID_ARGUMENT,
                      "a broadcast input's gradient has too many rows for one launch");
    cudaLaunchAttribute cluster;
    const cudaLaunchConfig_t config = configuration(blocks, cluster);
    const int64_t at_once = kernel_.keeps_sums ? plan_.segment_rows : int64_t{g_.chunks} * groups_;
    for (g_.first_row = 0; g_.first_row < plan_.segment_rows; g_.first_row += at_once)
      cudaLaunchKernelExC(&config, kernel_.function, &args);
    return EXT_OK;
  }

  const ext_row_plan &plan_;
  const traits kernel_;
  const bool has_sums_;
  geometry &g_;
  int multiprocessors_ = 1, lanes_ = 1, groups_ = 1;
  size_t shared_bytes_ = 0;
};

inline bool is_aligned(const ext_row_plan &plan, const ext_row_operand &o, int N) {
  int64_t elements = reinterpret_cast<uintptr_t>(o.data) / size_of(o.dtype);
  for (int d = 0; d < plan.ndim; d++) elements |= o.strides[d];
  return elements % N == 0;
}

inline operand operand_of(const ext_row_plan &plan, const ext_row_operand &given) {
  operand o{given, 0, 0};
  for (int d = 0; d < plan.ndim; d++)
    (o.strides[d] < 0 ? o.lowest : o.highest) += (plan.shape[d] - 1) * o.strides[d];
  return o;
}

template <class C, bool Aligned, bool Sums>
traits traits_of() {
  return {reinterpret_cast<const void *>(kernel<C, Aligned, Sums>),
          C::N,
          C::template K<Sums>,
          sizeof(typename C::real),
          C::pass_count,
          C::reduction_count,
          C::reducing_passes,
          Aligned,
          Sums};
}

// Each kernel takes nvcc time, so one for ragged rows serves with sums and without.
template <class C>
traits choose_kernel(bool is_aligned, bool has_sums) {
  constexpr bool may_sum = C::sum_count > 0;
  if constexpr (C::N > 1) {
    if (!is_aligned) return traits_of<C, false, may_sum>();
  }
  if constexpr (may_sum && !C::always_sums && C::N > 1) {
    if (!has_sums) return traits_of<C, true, false>();
  }
  return traits_of<C, true, may_sum>();
}

template <class C>
ext_status launch(const ext_row_plan *plan) {
  arguments<C::count> args{};
  bool all_aligned = plan->width % C::N == 0, has_sums = false, leader_is_output = false;
  args.sink = plan->sink;
  args.leader = -1;
  for (int k = 0; k < C::count; k++) {
    const ext_row_role role = C::program::values[k].role;
    const operand &o = args.operands[k] = operand_of(*plan, plan->operands[k]);
    has_sums |= o.sums;
    if (role < EXT_ELEMENT_INPUT || role == EXT_ELEMENT_UNIFORM || o.step == 0 || o.sums) continue;
    all_aligned &= is_aligned(*plan, o, C::N);
    const bool is_output = role >= EXT_ELEMENT_OUTPUT;  // whose misaligned packs would cost most
    if (role == EXT_COLUMN_INPUT || (args.leader >= 0 && (leader_is_output || !is_output)))
      continue;
    args.leader = k;
    args.leader_shift = reinterpret_cast<uintptr_t>(o.data) / size_of(o.dtype) % C::N;
    leader_is_output = is_output;
  }
  args.leader = ext_max(args.leader, 0);

  launcher chosen(*plan, choose_kernel<C>(all_aligned, has_sums), has_sums, args);
  for (int k = 0; k < C::count; k++) {
    operand &o = args.operands[k];
    if (o.sums &&
        !(o.data = plan->partial_sums(plan, k, args.chunks, o.step ? plan->width : args.parts)))
      return ext_last_status();
  }
  return chosen.launch(&args);
}

template <class C>
constexpr ext_row_kernel kernel_of = {dtype_of<typename C::real>, C::dtypes, launch<C>};

}  // namespace ext::rows

#endif
