// Internal: lays out the grid of a row kernel, and launches it. rows_split.cuh divides the columns,
// and this divides the rows; rows_params.cuh draws both.
#ifndef EXT_TENSOR_DETAIL_ROWS_LAUNCH_CUH
#define EXT_TENSOR_DETAIL_ROWS_LAUNCH_CUH

#include <ext_tensor/detail/rows_gather.cuh>
#include <ext_tensor/detail/rows_split.cuh>

namespace ext::rows {

inline gpu_size size_of_current_gpu() {
  int device = 0;
  gpu_size size = {1, 1};
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&size.multiprocessors, cudaDevAttrMultiProcessorCount, device);
  cudaDeviceGetAttribute(&size.threads_per_multiprocessor, cudaDevAttrMaxThreadsPerMultiProcessor,
                         device);
  return size;
}

// The launch of one kernel for one call. Constructing one only splits the rows, so that candidates
// can be compared. The one that is chosen then gets lay_out_grid and launch.
class launcher {
 public:
  launcher(const ext_row_plan &plan, const kernel_traits &kernel, bool has_sums)
      : plan_(plan), kernel_(kernel), has_sums_(has_sums) {
    const gpu_size gpu = size_of_current_gpu();
    multiprocessors_ = gpu.multiprocessors;
    layout_.width = plan.width;
    layout_.ndim = plan.ndim;
    memcpy(layout_.shape, plan.shape, sizeof layout_.shape);
    layout_.width32 = plan.width;
    layout_.rows32 = plan.shape[0];
    const row_split chosen = row_splitter(kernel, rows(), plan.width, gpu).choose();
    layout_.parts = chosen.parts;
    layout_.cluster = chosen.cluster;
    layout_.part_length = chosen.part_length;
    layout_.tiles = chosen.tiles;
    lanes_ = chosen.lanes;
    // Narrower rows leave enough warps to hide the wait, and a prefetch then only crowds the cache.
    layout_.prefetches = lanes_ >= 32 && !splits_launches();
  }

  // Whether the kernel was compiled with the loops that this split needs.
  bool suits_kernel() const {
    return (kernel_.splits_launches || !splits_launches()) &&
           (kernel_.takes_tiles || layout_.tiles == 1);
  }

  // Completes the layout.
  const grid_layout &lay_out_grid() {
    layout_.warps = ext_ceil_div(lanes_, 32);
    layout_.cells = layout_.warps * layout_.cluster;
    layout_.cell_lanes = ext_min(next_power_of_two(layout_.cells), 32);
    choose_groups();
    choose_chunks();
    layout_.row_step = int64_t{layout_.chunks} * groups_;
    layout_.by_parts = ext_loop_divisor_of(layout_.parts);
    layout_.by_chunks = ext_loop_divisor_of(layout_.chunks);
    return layout_;
  }

  // The packs that a row's lanes could hold.
  int64_t capacity_in_packs() const {
    return int64_t{kernel_.packs_per_lane} * lanes_ * layout_.parts * layout_.tiles;
  }

  // The elements from the start of a thread's first pack in a tile to the end of its last.
  int thread_extent() const {
    return ((kernel_.packs_per_lane - 1) * lanes_ + 1) * kernel_.pack_size;
  }

  // `params` must be the base of a whole kernel_params, all of which CUDA copies.
  ext_status launch(grid_layout &params) const {
    if (plan_.segments > max_blocks / layout_.parts / layout_.chunks)
      return ext_fail(EXT_INVALID_ARGUMENT,
                      "its tensors are broadcast or sliced into too many pieces for one launch");
    cudaLaunchAttribute attribute;
    const unsigned second = plan_.ndim > 1 ? plan_.shape[1] : 1, third = plan_.segments / second;
    const dim3 grid = kernel_.is_aligned ? dim3(layout_.chunks * layout_.parts, second, third)
                                         : dim3(plan_.segments * layout_.chunks * layout_.parts);
    cudaLaunchConfig_t config = configuration(grid, attribute);
    if (plan_.overlaps_previous && kernel_.team_size && layout_.cluster == 1)
      detail::launch_early(kernel_.function, config, attribute);
    void *argument = &params;
    if (!splits_launches()) {
      params.only_pass = -1;
      params.preloaded_passes = layout_.tiles > 1 ? 1 : ~0U;
      cudaLaunchKernelExC(&config, kernel_.function, &argument);
      return EXT_OK;
    }
    const size_t cells = rows() * kernel_.reduction_count * layout_.parts;
    params.part_results = static_cast<cell *>(ext_scratch(plan_.call, cells * sizeof(cell)));
    if (!params.part_results) return ext_last_status();
    // If the last pass has reductions, one more launch merges them and runs the last row stage.
    const int last = kernel_.pass_count - !(kernel_.reducing_passes >> (kernel_.pass_count - 1));
    for (params.only_pass = 0; params.only_pass <= last; params.only_pass++) {
      params.preloaded_passes = 1U << params.only_pass;
      cudaLaunchKernelExC(&config, kernel_.function, &argument);
    }
    return EXT_OK;
  }

 private:
  static constexpr int64_t max_rows_in_sum = 1024;  // bounds the terms, and so the error, of a sum
  static constexpr int64_t max_blocks = INT32_MAX;

  int64_t rows() const { return plan_.segments * plan_.shape[0]; }
  bool splits_launches() const {
    return kernel_.reducing_passes && int(layout_.parts) != layout_.cluster;
  }

  // Sets the rows that a block works on at once, and the shared memory that they need.
  void choose_groups() {
    // Larger blocks leave fewer partial sums, but two must still fit on a multiprocessor.
    const int threads = has_sums_ && kernel_.registers <= 128 ? 2 * small_block : small_block;
    const int per_warp = ext_max(32 / lanes_, 1);
    groups_ = layout_.parts > 1 ? 1 : ext_max(threads / lanes_, 1);
    groups_ = ext_min(groups_, ext_ceil_div(plan_.shape[0], per_warp) * per_warp);
    const int exchanged = layout_.cells > 1 ? kernel_.cell_bytes(groups_ * layout_.cells) : 0;
    const int staged =
        groups_ * lanes_ * kernel_.packs_per_lane * kernel_.pack_size * kernel_.real_size;
    const int shifts = ext_ceil_div(groups_, 4) * sizeof(int4);  // nvcc reads them four at a time
    shared_bytes_ = ext_max(exchanged, has_sums_ ? staged + shifts : 0);
  }

  cudaLaunchConfig_t configuration(dim3 grid, cudaLaunchAttribute &cluster) const {
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {unsigned(layout_.cluster), 1, 1};
    return {grid,     dim3(lanes_, groups_), shared_bytes_, static_cast<cudaStream_t>(plan_.stream),
            &cluster, layout_.cluster > 1};
  }

  // The blocks that the whole GPU runs at once.
  int64_t resident_blocks() const {
    int count = 0;
    if (layout_.cluster == 1) {
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel_.function, lanes_ * groups_,
                                                    shared_bytes_);
      return int64_t{count} * multiprocessors_;
    }
    cudaLaunchAttribute cluster;
    const cudaLaunchConfig_t config = configuration(layout_.cluster, cluster);
    cudaOccupancyMaxActiveClusters(&count, kernel_.function, &config);
    return int64_t{count} * layout_.cluster;
  }

  // Rows that are a multiple of this many apart have the same alignment, in every tensor.
  int shift_period() const {
    if (kernel_.is_aligned) return 1;
    int64_t strides = kernel_.pack_size;
    for (int k = 0; k < kernel_.value_count; k++) {
      const ext_row_operand &tensor = plan_.operands[k];
      if (tensor.step != 0 && !tensor.sums) strides |= tensor.strides[0];
    }
    return kernel_.pack_size / (strides & -strides);
  }

  // Sets the blocks that share a segment's rows. Usually each group gets one row.
  void choose_chunks() {
    const int64_t steps = ext_ceil_div(plan_.shape[0], groups_),
                  others = plan_.segments * layout_.parts;
    int64_t chunks = steps;
    if (has_sums_) {
      // Only as many blocks as run at once, as each leaves a row of partial sums.
      chunks = ext_max(resident_blocks() / others, ext_ceil_div(steps, max_rows_in_sum));
      // All of a thread's rows must have the same shift, or its columns would change.
      const int period = shift_period(), unit = period / ext_min(period, groups_ & -groups_);
      chunks = ext_max(chunks / unit, 1) * unit;
    } else if (kernel_.team_size) {
      // A multiple of the blocks that run at once, so that the GPU stays full to the end.
      const int64_t wave = ext_max(resident_blocks() / others, 1);
      chunks = ext_ceil_div(steps, wave * row_ids::max_rows) * wave;
    }
    layout_.chunks = ext_min(ext_min(chunks, steps), max_blocks + 1);
  }

  const ext_row_plan &plan_;
  kernel_traits kernel_;
  bool has_sums_;
  grid_layout layout_{};
  int multiprocessors_ = 1, lanes_ = 1, groups_ = 1;
  size_t shared_bytes_ = 0;
};

}  // namespace ext::rows

#endif
