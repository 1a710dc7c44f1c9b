#include "emb_layernorm_grad.h"

#include <ext_tensor/isa.h>

enum { SCRATCH_ALIGNMENT = 256 }; /* bytes; whole cache lines on either device */

gradient_kernel EXT_ISA_VARIANTS(emb_layernorm_grad_cpu);

static ext_status emb_layernorm_grad_shape(ext_call *call) {
  int ndim = 0;
  ext_extent shape[3];
  EXT_TRY(embedding_result_shape(call, &ndim, shape));
  const ext_tensor *y_grad = ext_input(call, "y_grad");
  bool matches = ext_tensor_ndim(y_grad) == ndim;
  for (int d = 0; matches && d < ndim; d++)
    matches = ext_extent_match(call, ext_extent_at(call, y_grad, d), shape[d]);
  if (matches) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT, "y_grad has shape %s, but the result has [%s, %s%s%s]",
                  ext_shape_text(y_grad).chars, ext_extent_text(shape[0]).chars,
                  ext_extent_text(shape[1]).chars, ndim == 3 ? ", " : "",
                  ndim == 3 ? ext_extent_text(shape[2]).chars : "");
}

/* Gives where a part of the scratch memory starts, and moves `end` past it. */
static size_t reserve(size_t *end, int64_t count, size_t size) {
  size_t start = *end;
  *end += ((size_t)count * size + SCRATCH_ALIGNMENT - 1) / SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT;
  return start;
}

static int64_t padded(int64_t hidden) {
  return ext_ceil_div(hidden, ROW_ALIGNMENT) * ROW_ALIGNMENT;
}

size_t gradient_row_bytes(const embedding_job *forward) {
  return (size_t)padded(forward->hidden) * ext_dtype_size(ext_computing_dtype(forward->dtype));
}

ext_status gradient_job_allocate(ext_call *call, gradient_job *job, int64_t chunk_length,
                                 size_t record_bytes, size_t extra_bytes) {
  const embedding_job *forward = &job->forward;
  job->chunk_length = chunk_length;
  job->chunks = ext_ceil_div(forward->tokens, chunk_length);
  job->stride = padded(forward->hidden);
  int64_t recorded = needs_records(job) ? forward->tokens : 0;
  bool keeps_sums = recorded > 0 && forward->table_count > RECORDED_ROWS;
  size_t row_bytes = gradient_row_bytes(forward);
  int chunk_rows = 2 * job->sorted_lists + dense_count(job);

  size_t end = 0;
  size_t records = reserve(&end, recorded, record_bytes);
  size_t keys = reserve(&end, job->sorted_lists * forward->tokens, sizeof(uint64_t));
  size_t spare_keys = reserve(&end, job->sorted_lists * forward->tokens, sizeof(uint64_t));
  size_t sums = reserve(&end, keeps_sums ? recorded : 0, row_bytes);
  size_t partials = reserve(&end, job->chunks * chunk_rows, row_bytes);
  size_t extra = reserve(&end, 1, extra_bytes);
  char *memory = ext_scratch(call, end);
  if (!memory) return ext_last_status();
  job->records = memory + records;
  job->keys = (void *)(memory + keys);
  job->spare_keys = (void *)(memory + spare_keys);
  job->sums = keeps_sums ? memory + sums : NULL;
  job->partials = memory + partials;
  job->extra = memory + extra;
  return EXT_OK;
}

static void *data_if_wanted(ext_tensor *output) {
  return output ? ext_tensor_mutable_data(output, ext_tensor_dtype(output)) : NULL;
}

static ext_status run(ext_call *call, gradient_kernel *kernel) {
  if (ext_dim(call, "H") == 0) return EXT_OK;
  const ext_tensor *y_grad = ext_input(call, "y_grad");
  gradient_job job = {
      .y_grad = ext_tensor_data(y_grad, ext_tensor_dtype(y_grad)),
      .scale_grad = data_if_wanted(ext_output(call, "scale_grad")),
      .bias_grad = data_if_wanted(ext_output(call, "bias_grad")),
      .small_table = -1,
  };
  EXT_TRY(embedding_job_init(call, y_grad, &job.forward, job.lookups));
  ext_tensor *const *tables_grad = ext_outputs(call, "tables_grad");
  int64_t rows = 0;
  for (int k = 0; k < job.forward.table_count; k++) {
    if (!tables_grad[k]) continue;
    job.table_grads[k] = data_if_wanted(tables_grad[k]);
    if (job.small_table < 0 && job.lookups[k].rows <= SMALL_ROWS) {
      job.small_table = k;
    } else {
      job.sorted_lists++;
      rows = ext_max(rows, job.lookups[k].rows + 1);
    }
  }
  job.token_bits = bits_to_number(job.forward.tokens);
  job.row_bits = bits_to_number(rows);
  if (job.token_bits + job.row_bits > 64)
    return ext_fail(EXT_INVALID_ARGUMENT, "the tokens times a table's rows don't fit in 64 bits");
  return job.sorted_lists > 0 || has_dense_sums(&job) ? kernel(call, &job) : EXT_OK;
}

static ext_status on_cpu(ext_call *call) { return run(call, EXT_ISA_PICK(emb_layernorm_grad_cpu)); }
static inline ext_status on_gpu(ext_call *call) { return run(call, emb_layernorm_grad_gpu); }

EXT_OP(emb_layernorm_grad) = {
    .doc = "The gradients of emb_layernorm. Those of the tables are dense.",
    .inputs =
        "ids: list(K <= 64) strided int32 | int64[*], tables: list(K <= 64) strided T[_, H], "
        "scale: T | float32[H], bias: shape T | float32[H], y_grad: T[*, H]",
    .attrs = "eps: float = 1e-5",
    .outputs =
        "tables_grad: list(K <= 64) optional T[_, H], scale_grad: optional T | float32[H], "
        "bias_grad: optional T | float32[H]",
    .types = "T: float16 | bfloat16 | float32 | float64",
    .cpu = on_cpu,
    .gpu = EXT_GPU(on_gpu),
    .shape = emb_layernorm_grad_shape,
};
