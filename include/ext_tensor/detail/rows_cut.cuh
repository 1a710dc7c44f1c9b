// Internal: cuts a row into parts, tiles and lanes (see `geometry`). The rules and their numbers
// were fitted to timings of norms, softmaxes and losses on an H100 and an H200, at widths from 32
// to a million.
#ifndef EXT_TENSOR_DETAIL_ROWS_CUT_CUH
#define EXT_TENSOR_DETAIL_ROWS_CUT_CUH

#include <ext_tensor/detail/early_launch.cuh>
#include <ext_tensor/detail/rows_program.cuh>

namespace ext::rows {

// All that a launch needs to know of its kernel, so that what follows is compiled once.
struct traits {
  const void *function;
  int N, K, team, usual_tiles, max_lanes, registers, real_size, value_count, pass_count,
      reduction_count;
  uint32_t reducing_passes;
  bool is_plain, stores_elements, keeps_sums, takes_tiles, splits_launches;

  // The shared memory in which that many warps leave their totals. Two sets of cells take turns.
  int cell_bytes(int warps) const { return 2 * warps * reduction_count * int{sizeof(cell)}; }
};

// In threads. A block keeps all its registers until its last thread ends, so a small one wastes
// few.
constexpr int small_block = 128;

inline int power_of_two_from(int64_t n) { return n > 1 ? 1 << (64 - __builtin_clzll(n - 1)) : 1; }

// A row has a block for each part. If those blocks are one cluster, they exchange their totals
// through shared memory. Otherwise each pass is a launch, which leaves its totals for the next.
struct cut {
  int64_t parts;
  int cluster, part_length, tiles, lanes;
};

struct gpu_size {
  int multiprocessors, threads_each;
};

class cutter {
 public:
  cutter(const traits &kernel, int64_t rows, int64_t width, gpu_size gpu)
      : kernel_(kernel), rows_(rows), width_(width), gpu_(gpu) {
    const int spare = kernel.is_plain ? 0 : kernel.N - 1;  // a shifted row may span one more pack
    packs_ = ext_max(ext_ceil_div((kernel.pass_count ? width : 0) + spare, kernel.N), 1);
  }

  cut choose() const {
    if (!kernel_.reducing_passes)  // two tiles halve the cost of reading a row's own values
      return into(parts_of(small_block * (kernel_.takes_tiles ? 2 : 1)), small_block);
    if (kernel_.keeps_sums) return of_summed_rows();
    return kernel_.pass_count > 1 ? of_held_rows() : of_streamed_rows();
  }

 private:
  // The first two are the same on every GPU from the T4 on.
  static constexpr int registers_per_multiprocessor = 64 << 10;
  static constexpr int max_shared_bytes = 48 << 10;    // that a kernel gets without asking
  static constexpr int64_t max_part_length = 1 << 22;  // which bounds the terms in a thread's sum

  // For kernels that sum columns. A thread keeps the sums of the columns that it holds, so it can't
  // move on to another tile. A row too wide for a cluster to hold takes a launch for each pass.
  cut of_summed_rows() const {
    const int most = kernel_.max_lanes;
    const int64_t parts = parts_of(lanes_for_two_blocks());
    if (parts == 1) return into(1, most);
    const int largest = largest_cluster();
    const int64_t wanted = ext_max(cluster_for(lanes_to_hold()), parts <= largest ? parts : 1);
    const int cluster = ext_min(wanted, largest);
    return parts_of(most) <= cluster ? into_cluster(cluster, most) : into(parts, most);
  }

  // Rows that are read again stay in registers as far as they can, so wide ones take a cluster.
  cut of_held_rows() const {
    const int most = lanes_for_two_blocks();
    int64_t lanes = lanes_to_hold();
    if (lanes > resident_lanes() / rows_) {  // with lanes to spare, tiles would only add waits
      lanes = ext_ceil_div(lanes, kernel_.usual_tiles);
      // In a ragged kernel, one more tile costs less than lanes of which a quarter are idle.
      if (!kernel_.is_plain && lanes > 8 && lanes < 64) lanes = lanes * 3 / 4;
    }
    if (lanes <= most) return into(1, whole_lanes(lanes));
    const int cluster = ext_min(cluster_for(lanes), largest_cluster());
    return cluster_or_more(cluster, ext_min(whole_lanes(ext_ceil_div(lanes, cluster)), most));
  }

  // Rows that are read once need not stay in registers, so a thread takes many tiles. If rows are
  // few, each gets more lanes, but no more than the GPU runs at once. Blocks that had to wait for
  // room would run last, with most of the GPU idle.
  cut of_streamed_rows() const {
    constexpr int usual_packs = 32;
    const int64_t to_fill = ext_min(resident_lanes() * 3 / 4 / rows_, lanes_to_hold());
    const int64_t lanes = ext_max(to_fill, ext_min(ext_ceil_div(packs_, usual_packs), small_block));
    const int64_t blocks = ext_ceil_div(lanes, kernel_.max_lanes);
    const int cluster = blocks > 1 ? ext_min(blocks, largest_cluster()) : 1;
    return cluster_or_more(cluster, ext_min(whole_lanes(lanes / cluster), kernel_.max_lanes));
  }

  // Gives each row one cluster, unless its parts would be too long, or the clusters would fill less
  // than a quarter of the GPU. Then a row gets more blocks, at the price of a launch for each pass.
  cut cluster_or_more(int cluster, int most_lanes) const {
    constexpr int lanes = 2 * small_block, blocks_to_fill = 4;  // a multiprocessor
    const int64_t to_fill =
        ext_min(ext_ceil_div(blocks_to_fill * gpu_.multiprocessors, rows_), parts_of(lanes));
    const int64_t fewest = ext_ceil_div(width_, max_part_length);
    return to_fill <= 4 * cluster && fewest <= cluster ? into_cluster(cluster, most_lanes)
                                                       : into(ext_max(to_fill, fewest), lanes);
  }

  // Up to that many parts, with the fewest tiles and then the fewest lanes that cover one.
  cut into(int64_t parts, int most_lanes) const {
    // In packs. Parts start on a cache line where their row does, and split no team's pack.
    const int line = ext_max(kernel_.team, 8);
    const int64_t packs = parts > 1 ? ext_ceil_div(packs_, parts * line) * line : packs_;
    const int64_t tiles = ext_ceil_div(packs, most_lanes * kernel_.K);
    const int lanes = whole_lanes(
        ext_max(ext_ceil_div(packs, tiles * kernel_.K), parts > 1 ? 32 : fewest_lanes()));
    return {ext_ceil_div(packs_, packs), 1, int(packs * kernel_.N),
            int(ext_ceil_div(packs, lanes * kernel_.K)), lanes};
  }

  cut into_cluster(int blocks, int most_lanes) const {
    cut made = into(blocks, most_lanes);
    made.parts = made.cluster = blocks;
    return made;
  }

  // Neighbouring lanes' packs go to L2 in one request, so too few lanes make many small requests.
  // That slows stores most: after a load, L1 has the neighbouring packs for a while. A kernel that
  // sums columns gets fewer lanes, as it pays for all K packs even when a lane uses only some.
  int fewest_lanes() const {
    if (kernel_.team) return kernel_.team;
    if (!kernel_.stores_elements) return ext_min(ext_ceil_div(packs_, 12), 4);
    if (kernel_.keeps_sums) return packs_ >= 16 ? 4 : ext_min(packs_, 2);
    return packs_ >= 24 ? 8 : packs_ > 8 ? 4 : ext_min(packs_, 2);
  }

  // Rounds up to lanes that divide a warp, or are whole warps.
  static int64_t whole_lanes(int64_t lanes) {
    return lanes > 32 ? ext_ceil_div(lanes, 32) * 32 : power_of_two_from(lanes);
  }

  // The blocks for that many lanes. They are small while eight of them are enough, and then grow to
  // twice that size before the cluster does, as large clusters leave more of a GPU unused.
  static int64_t cluster_for(int64_t lanes) {
    return ext_max(ext_min(ext_ceil_div(lanes, small_block), 8),
                   ext_ceil_div(lanes, 2 * small_block));
  }

  // The most blocks that the GPU allows in a cluster and whose totals fit in shared memory. It is 1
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

  int64_t lanes_to_hold() const { return ext_ceil_div(packs_, kernel_.K); }
  int64_t parts_of(int lanes) const { return ext_ceil_div(lanes_to_hold(), lanes); }

  int resident_lanes() const {
    return ext_min(registers_per_multiprocessor / kernel_.registers, gpu_.threads_each) *
           gpu_.multiprocessors;
  }

  // The most lanes with which a block leaves room for another, to work while it waits.
  int lanes_for_two_blocks() const {
    return ext_min(registers_per_multiprocessor / 2 / kernel_.registers / 32 * 32,
                   kernel_.max_lanes);
  }

  const traits &kernel_;
  int64_t rows_, width_, packs_;
  gpu_size gpu_;
};

}  // namespace ext::rows

#endif
