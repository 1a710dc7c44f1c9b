// The steps "sort" and "clear" on a GPU.
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "../upload.cuh"
#include "short_sort.cuh"

namespace {

// A CUB algorithm is called twice: for the size of its scratch memory, and then with that.
template <class Algorithm>
ext_status run_cub(ext_call *call, Algorithm algorithm) {
  size_t bytes = 0;
  EXT_TRY(status_of(algorithm(nullptr, bytes)));
  void *scratch = ext_scratch(call, bytes);
  return scratch ? status_of(algorithm(scratch, bytes)) : ext_last_status();
}

// A sparse gradient's rows are numbered by counting the runs. The kernels for that have a block for
// each chunk, and keep the counts in the spare keys.
struct own_key {
  const summed_table &t;
  int64_t i = (blockIdx.x - t.first_chunk) * CHUNK_KEYS + threadIdx.x;  // among the table's

  __device__ explicit own_key(const table_grad &g)
      : t(*table_of_chunk(g.tables_on_gpu, g.table_count, blockIdx.x)) {}
};

__global__ void mark_runs(const __grid_constant__ table_grad g) {
  const auto [t, i] = own_key(g);
  const int64_t row = row_of_key(&g, &t, i);
  if (i < t.keys) g.spare_keys[t.first_key + i] = row < t.rows && row != row_of_key(&g, &t, i - 1);
}

// Lists the rows, and gives each key its row's place in that list.
__global__ void renumber(const __grid_constant__ table_grad g) {
  const auto [t, i] = own_key(g);
  if (i >= t.keys) return;
  auto runs_before = [&, first = t.first_key](int64_t key) -> int64_t {
    return first + key > 0 ? g.spare_keys[first + key - 1] : 0;
  };
  const int64_t row = row_of_key(&g, &t, i), earlier = runs_before(0),
                count = runs_before(t.keys) - earlier;
  if (i >= count) t.touched[i] = row < t.rows ? row : 0;
  if (i == 0) *t.touched_count = count;
  if (row == t.rows) return;
  const int64_t place = runs_before(i + 1) - earlier - 1;
  if (runs_before(i + 1) != runs_before(i)) t.touched[place] = row;
  uint64_t &key = g.keys[t.first_key + i];
  key = key_of(&g, &t, place, entry_of(&g, key));
}

constexpr int clear_threads = 256;

// Each row of blocks takes a table. A block takes `block_rows` rows at a time: its threads each
// search the keys for one, and then zero those that have no run together.
template <class Word>
__device__ void clear_table(const table_grad &g, const summed_table &t, int64_t row_words,
                            int block_rows) {
  __shared__ bool has_run[clear_threads];
  const int64_t rows = gradient_rows(&t);
  const int lanes = ext_min(row_words, clear_threads), groups = clear_threads / lanes;
  for (int64_t first = int64_t{blockIdx.x} * block_rows; first < rows;
       first += int64_t{gridDim.x} * block_rows) {
    const int count = ext_min(block_rows, rows - first);
    if (const int64_t row = first + threadIdx.x; threadIdx.x < count)
      has_run[threadIdx.x] = row < t.rows && row_of_key(&g, &t, first_key_from(&g, &t, row)) == row;
    __syncthreads();
    for (int r = threadIdx.x / lanes; r < count && threadIdx.x < groups * lanes; r += groups) {
      Word *row = static_cast<Word *>(t.gradient) + (first + r) * row_words;
      for (int64_t w = threadIdx.x % lanes; !has_run[r] && w < row_words; w += lanes) row[w] = {};
    }
    __syncthreads();
  }
}

__host__ __device__ int64_t row_bytes_of(const summed_table &t) {
  return t.width * float_bytes(t.dtype);
}

// Wide rows come fewer at a time, so that a table of them still has enough blocks.
__host__ __device__ int block_rows_of(const summed_table &t) {
  constexpr int block_bytes = 128 << 10;
  return ext_min(ext_ceil_div(block_bytes, ext_max(row_bytes_of(t), 1)), clear_threads);
}

__global__ void __launch_bounds__(clear_threads) clear_rows(const __grid_constant__ table_grad g) {
  let_next_kernel_start();
  const summed_table t = g.tables_on_gpu[blockIdx.y];
  const int64_t bytes = row_bytes_of(t),
                alignment = bytes | reinterpret_cast<uintptr_t>(t.gradient);
  if (t.gradient && bytes > 0) {
    alignment % 16 == 0  ? clear_table<uint4>(g, t, bytes / 16, block_rows_of(t))
    : alignment % 4 == 0 ? clear_table<uint32_t>(g, t, bytes / 4, block_rows_of(t))
                         : clear_table<uint16_t>(g, t, bytes / 2, block_rows_of(t));
  }
  // The sums write other rows, so only the kernel after this needs them.
  if (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) wait_for_previous_kernel();
}

ext_status number_touched_rows(ext_call *call, const table_grad &g) {
  const auto stream = static_cast<cudaStream_t>(g.stream);
  for (const summed_table *t = g.tables; t < g.tables + g.table_count; t++) {
    if (t->keys == 0)
      EXT_TRY(status_of(cudaMemsetAsync(t->touched_count, 0, sizeof(int64_t), stream)));
  }
  if (g.chunks == 0) return EXT_OK;
  const launch_config shape{unsigned(g.chunks), CHUNK_KEYS, 0, stream};
  EXT_TRY(launch_kernel(/*is_early=*/false, mark_runs, shape, g));
  EXT_TRY(run_cub(call, [&](void *scratch, size_t &bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, g.spare_keys, g.key_count, stream);
  }));
  return launch_kernel(/*is_early=*/false, renumber, shape, g);
}

ext_status sort_by_cub(ext_call *call, table_grad *g) {
  cub::DoubleBuffer<uint64_t> keys(g->keys, g->spare_keys);
  EXT_TRY(run_cub(call, [&](void *scratch, size_t &bytes) {
    return cub::DeviceRadixSort::SortKeys(scratch, bytes, keys, g->key_count, g->entry_bits,
                                          g->entry_bits + g->row_bits,
                                          static_cast<cudaStream_t>(g->stream));
  }));
  g->keys = keys.Current();
  g->spare_keys = keys.Alternate();
  return EXT_OK;
}

}  // namespace

ext_status table_grad_upload(ext_call *call, table_grad *g) {
  if (short_sort::suits(*g)) {
    g->digit_counts = static_cast<int *>(ext_scratch(call, short_sort::count_bytes(*g)));
    if (!g->digit_counts) return ext_last_status();
  }
  return upload_to_scratch(call, g->tables, g->table_count, g->stream, g->tables_on_gpu);
}

ext_status table_grad_sort_gpu(ext_call *call, table_grad *g) {
  EXT_TRY(short_sort::suits(*g) ? short_sort::run(g) : sort_by_cub(call, g));
  return g->tables[0].touched ? number_touched_rows(call, *g) : EXT_OK;
}

ext_status table_grad_clear_gpu(const table_grad *g) {
  constexpr int max_blocks = 1 << 15;  // of all tables, since those of a small one are idle
  int64_t blocks = 1;
  for (const summed_table *t = g->tables; t < g->tables + g->table_count; t++)
    blocks = ext_max(blocks, ext_ceil_div(gradient_rows(t), block_rows_of(*t)));
  const dim3 grid(ext_min(blocks, ext_max(max_blocks / g->table_count, 256)), g->table_count);
  return launch_kernel(/*is_early=*/g->chunks > 0, clear_rows, {grid, clear_threads, 0, g->stream},
                       *g);
}
