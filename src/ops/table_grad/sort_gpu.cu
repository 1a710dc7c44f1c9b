// The steps "sort" and "clear" of table_grad.h on a GPU. The sort is short_sort.cuh's for few keys,
// and otherwise CUB's radix sort.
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

// For a sparse gradient, each key's row is replaced by the number of its segment. That takes three
// steps, which keep their counts in the spare keys:
//
//   sorted rows           2 2 5 5 5 9
//   mark_segment_starts   1 0 1 0 0 1
//   prefix sum            1 1 2 2 2 3
//   renumber              0 0 1 1 1 2     and `touched` starts with 2 5 9
//
// The two kernels have a block for each chunk and a thread for each key, which this finds.
struct thread_key {
  const summed_table &table;
  // Its index among the table's keys.
  int64_t i = (blockIdx.x - table.first_chunk) * CHUNK_KEYS + threadIdx.x;

  __device__ explicit thread_key(const table_grad &grad)
      : table(*table_of_chunk(grad.tables_on_gpu, grad.table_count, blockIdx.x)) {}
};

__global__ void mark_segment_starts(const __grid_constant__ table_grad grad) {
  const auto [table, i] = thread_key(grad);
  const int64_t row = row_of_key(&grad, &table, i);
  if (i < table.keys)
    grad.spare_keys[table.first_key + i] =
        row < table.rows && row != row_of_key(&grad, &table, i - 1);
}

// Lists the rows that have a segment, and replaces each key's row by its index in that list.
__global__ void renumber(const __grid_constant__ table_grad grad) {
  const auto [table, i] = thread_key(grad);
  if (i >= table.keys) return;
  auto segments_before = [&, first = table.first_key](int64_t key) -> int64_t {
    return first + key > 0 ? grad.spare_keys[first + key - 1] : 0;
  };
  const int64_t row = row_of_key(&grad, &table, i), earlier = segments_before(0),
                count = segments_before(table.keys) - earlier;
  if (i >= count) table.touched[i] = row < table.rows ? row : 0;
  if (i == 0) *table.touched_count = count;
  if (row == table.rows) return;
  const int64_t segment = segments_before(i + 1) - earlier - 1;
  if (segments_before(i + 1) != segments_before(i)) table.touched[segment] = row;
  uint64_t &key = grad.keys[table.first_key + i];
  key = make_key(&grad, &table, segment, entry_of_key(&grad, key));
}

constexpr int clear_threads = 256;

// Zeroes a table's rows that have no segment, in stores of one `Word`. A block takes `block_rows`
// rows at a time. First a thread for each row searches the keys for it, and then all threads write
// the zeros together.
template <class Word>
__device__ void clear_table(const table_grad &grad, const summed_table &table, int64_t row_words,
                            int block_rows) {
  __shared__ bool has_segment[clear_threads];
  const int64_t rows = gradient_rows(&table);
  const int lanes = ext_min(row_words, clear_threads), groups = clear_threads / lanes;
  for (int64_t first = int64_t{blockIdx.x} * block_rows; first < rows;
       first += int64_t{gridDim.x} * block_rows) {
    const int count = ext_min(block_rows, rows - first);
    if (const int64_t row = first + threadIdx.x; threadIdx.x < count)
      has_segment[threadIdx.x] =
          row < table.rows &&
          row_of_key(&grad, &table, first_key_at_least(&grad, &table, row)) == row;
    __syncthreads();
    for (int r = threadIdx.x / lanes; r < count && threadIdx.x < groups * lanes; r += groups) {
      Word *row = static_cast<Word *>(table.gradient) + (first + r) * row_words;
      for (int64_t w = threadIdx.x % lanes; !has_segment[r] && w < row_words; w += lanes)
        row[w] = {};
    }
    __syncthreads();
  }
}

__host__ __device__ int64_t row_bytes_of(const summed_table &table) {
  return table.width * float_bytes(table.dtype);
}

// Wide rows come fewer at a time, so that a table of them still has enough blocks.
__host__ __device__ int block_rows_of(const summed_table &table) {
  constexpr int block_bytes = 128 << 10;
  return ext_min(ext_ceil_div(block_bytes, ext_max(row_bytes_of(table), 1)), clear_threads);
}

// blockIdx.y is the table.
__global__ void __launch_bounds__(clear_threads)
    clear_rows(const __grid_constant__ table_grad grad) {
  let_next_kernel_start();
  const summed_table table = grad.tables_on_gpu[blockIdx.y];
  const int64_t bytes = row_bytes_of(table),
                alignment = bytes | reinterpret_cast<uintptr_t>(table.gradient);
  if (table.gradient && bytes > 0) {
    alignment % 16 == 0  ? clear_table<uint4>(grad, table, bytes / 16, block_rows_of(table))
    : alignment % 4 == 0 ? clear_table<uint32_t>(grad, table, bytes / 4, block_rows_of(table))
                         : clear_table<uint16_t>(grad, table, bytes / 2, block_rows_of(table));
  }
  // The previous kernel is the step "sum". It writes other rows, so this one need not wait for it.
  // But one block must, so that the next kernel comes after both.
  if (blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) wait_for_previous_kernel();
}

ext_status number_touched_rows(ext_call *call, const table_grad &grad) {
  const auto stream = static_cast<cudaStream_t>(grad.stream);
  for (const summed_table *table = grad.tables; table < grad.tables + grad.table_count; table++) {
    if (table->keys == 0)
      EXT_TRY(status_of(cudaMemsetAsync(table->touched_count, 0, sizeof(int64_t), stream)));
  }
  if (grad.chunks == 0) return EXT_OK;
  const launch_config shape{unsigned(grad.chunks), CHUNK_KEYS, 0, stream};
  EXT_TRY(launch_kernel(/*is_early=*/false, mark_segment_starts, shape, grad));
  EXT_TRY(run_cub(call, [&](void *scratch, size_t &bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, grad.spare_keys, grad.key_count, stream);
  }));
  return launch_kernel(/*is_early=*/false, renumber, shape, grad);
}

ext_status sort_by_cub(ext_call *call, table_grad *grad) {
  cub::DoubleBuffer<uint64_t> keys(grad->keys, grad->spare_keys);
  EXT_TRY(run_cub(call, [&](void *scratch, size_t &bytes) {
    return cub::DeviceRadixSort::SortKeys(scratch, bytes, keys, grad->key_count, grad->entry_bits,
                                          grad->entry_bits + grad->row_bits,
                                          static_cast<cudaStream_t>(grad->stream));
  }));
  grad->keys = keys.Current();
  grad->spare_keys = keys.Alternate();
  return EXT_OK;
}

}  // namespace

// The GPU's part of the step "plan".
ext_status table_grad_upload(ext_call *call, table_grad *grad) {
  if (short_sort::can_sort(*grad)) {
    grad->digit_counts = static_cast<int *>(ext_scratch(call, short_sort::count_bytes(*grad)));
    if (!grad->digit_counts) return ext_last_status();
  }
  return upload_to_scratch(call, grad->tables, grad->table_count, grad->stream,
                           grad->tables_on_gpu);
}

ext_status table_grad_sort_gpu(ext_call *call, table_grad *grad) {
  EXT_TRY(short_sort::can_sort(*grad) ? short_sort::sort(grad) : sort_by_cub(call, grad));
  return grad->tables[0].touched ? number_touched_rows(call, *grad) : EXT_OK;
}

ext_status table_grad_clear_gpu(const table_grad *grad) {
  constexpr int max_blocks = 1 << 15;  // over all tables, as a small table's are mostly idle
  int64_t blocks = 1;
  for (const summed_table *table = grad->tables; table < grad->tables + grad->table_count; table++)
    blocks = ext_max(blocks, ext_ceil_div(gradient_rows(table), block_rows_of(*table)));
  const dim3 grid(ext_min(blocks, ext_max(max_blocks / grad->table_count, 256)), grad->table_count);
  return launch_kernel(/*is_early=*/grad->chunks > 0, clear_rows,
                       {grid, clear_threads, 0, grad->stream}, *grad);
}
