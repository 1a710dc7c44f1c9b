// Internal: chooses how many parts, tiles and lanes a row gets; rows_params.cuh draws those.
//
// The rules and their numbers were fitted to timings of norms, softmaxes and losses on an H100 and
// an H200, at widths from 32 to a million.
#ifndef EXT_TENSOR_DETAIL_ROWS_SPLIT_CUH
#define EXT_TENSOR_DETAIL_ROWS_SPLIT_CUH

#include <ext_tensor/detail/early_launch.cuh>
#include <ext_tensor/detail/rows_params.cuh>

namespace ext::rows {

// The compile-time facts of a kernel (see rows_program.cuh) as plain data. The code that plans a
// launch takes this, so that it is no template, and is compiled once.
struct kernel_traits {
  const void *function;
  int pack_size, packs_per_lane, team_size, usual_tiles, max_lanes, registers, real_size,
      value_count, pass_count, reduction_count;
  uint32_t reducing_passes;
  bool is_aligned, stores_elements, sums_columns, takes_tiles, splits_launches;

  // The shared memory in which that many warps exchange their partial results: two sets of cells.
  int cell_bytes(int warps) const { return 2 * warps * reduction_count * int{sizeof(cell)}; }
};

// The usual number of threads in a block. A block keeps all its registers until its last thread
// ends, so a small one wastes few.
constexpr int small_block = 128;

inline int next_power_of_two(int64_t n) { return n > 1 ? 1 << (64 - __builtin_clzll(n - 1)) : 1; }

// A row has a block for each part. If those blocks are one cluster (`parts == cluster`), they
// combine their reductions through shared memory. Otherwise each pass is a launch, which leaves its
// partial results for the next.
struct row_split {
  int64_t parts;
  int cluster, part_length, tiles, lanes;  // `part_length` is in elements
};

struct gpu_size {
  int multiprocessors, threads_per_multiprocessor;
};

class row_splitter {
 public:
  row_splitter(const kernel_traits &kernel, int64_t rows, int64_t width, gpu_size gpu)
      : kernel_(kernel), rows_(rows), width_(width), gpu_(gpu) {
    // A shifted row may reach into one more pack.
    const int spare = kernel.is_aligned ? 0 : kernel.pack_size - 1;
    packs_ = ext_max(ext_ceil_div((kernel.pass_count ? width : 0) + spare, kernel.pack_size), 1);
  }

  row_split choose() const {
    if (!kernel_.reducing_passes)  // two tiles halve the cost of reading `[...]` inputs
      return into_parts(parts_with(small_block * (kernel_.takes_tiles ? 2 : 1)), small_block);
    if (kernel_.sums_columns) return split_for_column_sums();
    return kernel_.pass_count > 1 ? split_for_several_passes() : split_for_one_pass();
  }

 private:
  // The first two are the same on every GPU from the T4 on.
  static constexpr int registers_per_multiprocessor = 64 << 10;
  static constexpr int max_shared_bytes = 48 << 10;  // that a kernel gets without asking

  // It bounds the terms in a thread's sum, and so its rounding error.
  static constexpr int64_t max_part_length = 1 << 22;

  // For kernels that sum over rows. A thread keeps the sums of the columns that it holds, so it
  // can't move on to another tile. A row too wide for a cluster to hold takes a launch for each
  // pass.
  row_split split_for_column_sums() const {
    const int most = kernel_.max_lanes;
    const int64_t parts = parts_with(lanes_for_two_blocks());
    if (parts == 1) return into_parts(1, most);
    const int largest = largest_cluster();
    const int64_t wanted = ext_max(cluster_for(lanes_to_hold()), parts <= largest ? parts : 1);
    const int cluster = ext_min(wanted, largest);
    return parts_with(most) <= cluster ? into_cluster(cluster, most) : into_parts(parts, most);
  }

  // With several passes, a row should stay in registers as far as it can, so wide ones take a
  // cluster.
  row_split split_for_several_passes() const {
    const int most = lanes_for_two_blocks();
    int64_t lanes = lanes_to_hold();
    if (lanes > resident_lanes() / rows_) {  // only if the GPU is full do tiles pay
      lanes = ext_ceil_div(lanes, kernel_.usual_tiles);
      // In the general kernel, one more tile costs less than leaving a quarter of the lanes idle.
      if (!kernel_.is_aligned && lanes > 8 && lanes < 64) lanes = lanes * 3 / 4;
    }
    if (lanes <= most) return into_parts(1, round_up_lanes(lanes));
    const int cluster = ext_min(cluster_for(lanes), largest_cluster());
    return cluster_or_more(cluster, ext_min(round_up_lanes(ext_ceil_div(lanes, cluster)), most));
  }

  // With one pass, a row need not stay in registers, so a thread takes many tiles. If rows are few,
  // each gets more lanes, but no more than the GPU runs at once. Blocks that had to wait for room
  // would run last, with most of the GPU idle.
  row_split split_for_one_pass() const {
    constexpr int usual_packs = 32;
    const int64_t to_fill = ext_min(resident_lanes() * 3 / 4 / rows_, lanes_to_hold());
    const int64_t lanes = ext_max(to_fill, ext_min(ext_ceil_div(packs_, usual_packs), small_block));
    const int64_t blocks = ext_ceil_div(lanes, kernel_.max_lanes);
    const int cluster = blocks > 1 ? ext_min(blocks, largest_cluster()) : 1;
    return cluster_or_more(cluster, ext_min(round_up_lanes(lanes / cluster), kernel_.max_lanes));
  }

  // Gives each row one cluster, unless its parts would be too long, or the clusters would fill less
  // than a quarter of the GPU. Then a row gets more blocks, at the price of a launch for each pass.
  row_split cluster_or_more(int cluster, int most_lanes) const {
    constexpr int lanes = 2 * small_block, blocks_to_fill = 4;  // the second is per multiprocessor
    const int64_t to_fill =
        ext_min(ext_ceil_div(blocks_to_fill * gpu_.multiprocessors, rows_), parts_with(lanes));
    const int64_t fewest = ext_ceil_div(width_, max_part_length);
    return to_fill <= 4 * cluster && fewest <= cluster
               ? into_cluster(cluster, most_lanes)
               : into_parts(ext_max(to_fill, fewest), lanes);
  }

  // Up to that many parts, with the fewest tiles and then the fewest lanes that cover one.
  row_split into_parts(int64_t parts, int most_lanes) const {
    // A part is a multiple of this many packs. Eight are a cache line, so parts start on one if
    // their row does. Nor may a part end within a team's packs.
    const int part_multiple = ext_max(kernel_.team_size, 8);
    const int64_t packs =
        parts > 1 ? ext_ceil_div(packs_, parts * part_multiple) * part_multiple : packs_;
    const int64_t tiles = ext_ceil_div(packs, most_lanes * kernel_.packs_per_lane);
    const int lanes = round_up_lanes(ext_max(ext_ceil_div(packs, tiles * kernel_.packs_per_lane),
                                             parts > 1 ? 32 : fewest_lanes()));
    return {ext_ceil_div(packs_, packs), 1, int(packs * kernel_.pack_size),
            int(ext_ceil_div(packs, lanes * kernel_.packs_per_lane)), lanes};
  }

  row_split into_cluster(int blocks, int most_lanes) const {
    row_split made = into_parts(blocks, most_lanes);
    made.parts = made.cluster = blocks;
    return made;
  }

  // Neighbouring lanes' packs go to L2 in one request, so too few lanes make many small requests.
  // That slows stores most: after a load, L1 has the neighbouring packs for a while. A kernel that
  // sums columns gets fewer lanes, as it pays for all its packs even when a lane uses only some.
  int fewest_lanes() const {
    if (kernel_.team_size) return kernel_.team_size;
    if (!kernel_.stores_elements) return ext_min(ext_ceil_div(packs_, 12), 4);
    if (kernel_.sums_columns) return packs_ >= 16 ? 4 : ext_min(packs_, 2);
    return packs_ >= 24 ? 8 : packs_ > 8 ? 4 : ext_min(packs_, 2);
  }

  // Rounds up to lanes that divide a warp, or are whole warps.
  static int64_t round_up_lanes(int64_t lanes) {
    return lanes > 32 ? ext_ceil_div(lanes, 32) * 32 : next_power_of_two(lanes);
  }

  // The blocks for that many lanes. They are small while eight of them are enough, and then grow to
  // twice that size before the cluster does, as large clusters leave more of a GPU unused.
  static int64_t cluster_for(int64_t lanes) {
    return ext_max(ext_min(ext_ceil_div(lanes, small_block), 8),
                   ext_ceil_div(lanes, 2 * small_block));
  }

  // The most blocks that the GPU allows in a cluster and whose cells fit in shared memory. It is 1
  // if the kernel was compiled for a GPU without clusters.
  int largest_cluster() const {
    if (!detail::is_built_for_hopper(kernel_.function)) return 1;
    cudaFuncSetAttribute(kernel_.function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    cudaFuncAttributes built{};
    cudaFuncGetAttributes(&built, kernel_.function);
    const int bytes = max_shared_bytes - built.sharedSizeBytes;
    const cudaLaunchConfig_t config = {dim3(1), dim3(kernel_.max_lanes), size_t(bytes)};
    int blocks = 1;
    cudaOccupancyMaxPotentialClusterSize(&blocks, kernel_.function, &config);
    return ext_max(ext_min(blocks, bytes / kernel_.cell_bytes(kernel_.max_lanes / 32)), 1);
  }

  // The lanes that would hold a whole row in one tile, and the blocks of `lanes` that they make.
  int64_t lanes_to_hold() const { return ext_ceil_div(packs_, kernel_.packs_per_lane); }
  int64_t parts_with(int lanes) const { return ext_ceil_div(lanes_to_hold(), lanes); }

  // The threads of this kernel that the whole GPU runs at once.
  int resident_lanes() const {
    return ext_min(registers_per_multiprocessor / kernel_.registers,
                   gpu_.threads_per_multiprocessor) *
           gpu_.multiprocessors;
  }

  // The most lanes with which two blocks fit on a multiprocessor, so that one can work while the
  // other waits.
  int lanes_for_two_blocks() const {
    return ext_min(registers_per_multiprocessor / 2 / kernel_.registers / 32 * 32,
                   kernel_.max_lanes);
  }

  const kernel_traits &kernel_;
  int64_t rows_, width_, packs_;
  gpu_size gpu_;
};

}  // namespace ext::rows

#endif
