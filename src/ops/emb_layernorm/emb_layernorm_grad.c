/* emb_layernorm_grad: its declaration, and the steps that compute it. emb_layernorm.h has the
 * method. Start at `run`, near the end. */
#include "../alignment.h"
#include "../on_gpu.h"
#include "../table_grad/sum_cpu.h"
#include "emb_layernorm.h"

/* Recomputing a term reads all the tables, and is done once for each table that wants a gradient.
 * With more tables than this, of which more than two want one, it is cheaper to store the terms. */
enum { MAX_TABLES_TO_RECOMPUTE = 4 };

terms_adder EXT_ISA_VARIANTS(add_token_terms);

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

/* A table_grad, with room for its tables, and the ids that each one takes. */
typedef struct grad_plan {
  table_grad sums;
  summed_table tables[EXT_GATHER_MAX_TABLES];
  id_sources sources;
} grad_plan;

static sum_target target_of(ext_tensor *output) {
  if (!output) return (sum_target){NULL, EXT_NO_DTYPE};
  return (sum_target){ext_tensor_mutable_data(output, ext_tensor_dtype(output)),
                      ext_tensor_dtype(output)};
}

/* Adds a table to the plan. `source` is as in id_sources. */
static void add_table(grad_plan *plan, const token_terms *terms, int source, sum_target gradient) {
  const ext_gather *gather = &terms->gather;
  const int64_t size = (int64_t)ext_dtype_size(gather->dtype),
                tokens = gather->outer_size * gather->inner_size;
  bool is_packed =
      is_whole_packs(terms->y_grad, gather->width * size) && is_whole_packs(gradient.data, 0);
  for (int k = 0; k < gather->count; k++)
    is_packed &= is_whole_packs(gather->tables[k].data, gather->tables[k].row_stride * size);
  plan->sources.of[plan->sums.table_count] = (int8_t)source;
  plan->tables[plan->sums.table_count++] =
      (summed_table){.gradient = gradient.data,
                     .dtype = gradient.dtype,
                     .is_packed = is_packed,
                     .rows = source < 0 ? tokens : gather->tables[source].rows,
                     .width = gather->width,
                     .keys = tokens};
}

static ext_status plan_sums(ext_call *call, grad_plan *plan, const ext_gather *gather) {
  return table_grad_plan(call, &plan->sums, gather->outer_size * gather->inner_size);
}

/* Writes each token's keys, and its token_rows if the terms have room for those, and sorts the
 * keys. */
static ext_status write_and_sort_keys(ext_call *call, grad_plan *plan, const token_terms *terms) {
  const ext_gather *gather = &terms->gather;
  table_grad *grad = &plan->sums;
  if (grad->is_on_gpu) EXT_TRY(ON_GPU(write_token_keys_gpu, grad, terms, plan->sources));
  for (int64_t outer = 0; !grad->is_on_gpu && outer < gather->outer_size; outer++) {
    for (int64_t inner = 0; inner < gather->inner_size; inner++) {
      if (terms->rows_of_tokens) write_token_rows(terms, outer, inner);
      for (int k = 0; k < grad->table_count; k++)
        write_token_key(grad, &grad->tables[k], gather, plan->sources.of[k], outer, inner);
    }
  }
  return table_grad_sort(call, grad);
}

/* A tensor in scratch memory, with the place and computing type of `like`, or NULL on failure. */
static ext_tensor *scratch_tensor(ext_call *call, const ext_tensor *like, int ndim,
                                  const int64_t *shape) {
  const ext_dtype dtype = ext_computing_dtype(ext_tensor_dtype(like));
  size_t bytes = ext_dtype_size(dtype);
  for (int d = 0; d < ndim; d++) bytes *= (size_t)shape[d];
  void *data = ext_scratch(call, bytes);
  return data ? ext_tensor_wrap(ext_tensor_place(like), dtype, ndim, shape,
                                (ext_memory){.data = data})
              : NULL;
}

/* Sorts the plan's keys, and sets the terms' scale and records. A GPU makes the records while it
 * sorts, as the sort leaves most of it idle. */
static ext_status sort_and_record(ext_call *call, grad_plan *plan, token_terms *terms) {
  const ext_gather *gather = &terms->gather;
  const ext_tensor *y_grad = ext_input(call, "y_grad");
  const int64_t shape[] = {gather->outer_size, gather->inner_size, RECORD_SIZE};
  ext_tensor *scale = scratch_tensor(call, y_grad, 1, &gather->width);
  ext_tensor *records =
      scale ? scratch_tensor(call, y_grad, gather->ndim + 1, shape + 2 - gather->ndim) : NULL;
  ext_status status =
      records ? ext_tensor_copy_from(scale, ext_input(call, "scale")) : ext_last_status();
  if (status == EXT_OK) status = write_and_sort_keys(call, plan, terms);
  if (status == EXT_OK) {
    terms->scale = ext_tensor_data(scale, ext_tensor_dtype(scale));
    terms->records = ext_tensor_data(records, ext_tensor_dtype(records));
    status = write_token_records(call, gather, scale, records);
  }
  ext_tensor_release(records);
  ext_tensor_release(scale);
  return status;
}

/* Computes the gradients of the plan's tables, and the extra sums, from recomputed terms. */
static ext_status sum_tokens(ext_call *call, grad_plan *plan, token_terms *terms) {
  plan->sums.extra_count = EXTRA_SUMS;
  EXT_TRY(plan_sums(call, plan, &terms->gather));
  terms->rows_of_tokens = ext_scratch(call, (size_t)plan->tables[0].keys * sizeof(token_rows));
  if (!terms->rows_of_tokens) return ext_last_status();
  EXT_TRY(sort_and_record(call, plan, terms));
  if (plan->sums.is_on_gpu) return ON_GPU(sum_tokens_gpu, &plan->sums, terms);
  return EXT_ISA_PICK(table_grad_sum_cpu)(&plan->sums, EXT_ISA_PICK(add_token_terms), terms);
}

/* The same from stored terms. They are first computed once, as the gradient of a table that has a
 * row for each token. The plan's tables then sum the rows of that. */
static ext_status sum_stored_terms(ext_call *call, grad_plan *plan, token_terms *terms) {
  const ext_gather *gather = &terms->gather;
  const ext_dtype computing = plan->sums.computing;
  const int64_t elements = gather->outer_size * gather->inner_size * gather->width;
  EXT_TRY(plan_sums(call, plan, gather));
  void *stored = ext_scratch(call, (size_t)elements * ext_dtype_size(computing));
  if (!stored) return ext_last_status();
  grad_plan storing = {.sums = plan->sums};
  storing.sums.tables = storing.tables;
  storing.sums.table_count = 0;
  add_table(&storing, terms, -1, (sum_target){stored, computing});
  EXT_TRY(sum_tokens(call, &storing, terms));
  terms->rows_of_tokens = NULL; /* stored terms read no table */
  EXT_TRY(write_and_sort_keys(call, plan, terms));
  return table_grad_sum_rows(&plan->sums, (scaled_rows){computing, NULL, stored});
}

static ext_status run(ext_call *call) {
  if (ext_dim(call, "H") == 0) return EXT_OK;
  const ext_tensor *y_grad = ext_input(call, "y_grad");
  const ext_dtype dtype = ext_tensor_dtype(y_grad);
  token_terms terms = {.y_grad = ext_tensor_data(y_grad, dtype), .small_table = -1};
  EXT_TRY(ext_gather_open(call, "ids", "tables", y_grad, &terms.gather));
  grad_plan plan = {.sums = {.stream = ext_tensor_stream(y_grad),
                             .is_on_gpu = ext_tensor_place(y_grad).kind == EXT_PLACE_GPU,
                             .computing = ext_computing_dtype(dtype),
                             .tables = plan.tables,
                             .extras = {target_of(ext_output(call, "scale_grad")),
                                        target_of(ext_output(call, "bias_grad"))}}};
  ext_tensor *const *tables_grad = ext_outputs(call, "tables_grad");
  bool has_extras = plan.sums.extras[SCALE_SUM].data || plan.sums.extras[BIAS_SUM].data;
  for (int k = 0; k < terms.gather.count; k++) {
    const sum_target gradient = target_of(tables_grad[k]);
    const int64_t rows = terms.gather.tables[k].rows,
                  row_bytes = terms.gather.width * (int64_t)ext_dtype_size(dtype);
    if (!gradient.data) continue;
    if (terms.small_table >= 0 || rows > SMALL_TABLE_ROWS) {
      add_table(&plan, &terms, k, gradient);
      continue;
    }
    terms.small_table = k;
    has_extras = true;
    for (int64_t row = 0; row < rows; row++)
      plan.sums.extras[SMALL_TABLE_SUMS + row] =
          (sum_target){(char *)gradient.data + row * row_bytes, dtype};
  }
  if (plan.sums.table_count > 2 && terms.gather.count > MAX_TABLES_TO_RECOMPUTE)
    return sum_stored_terms(call, &plan, &terms);
  /* The extra sums are made along with some table's, so add one whose gradient is not stored. */
  if (plan.sums.table_count == 0 && has_extras)
    add_table(&plan, &terms, terms.gather.largest, target_of(NULL));
  return plan.sums.table_count > 0 ? sum_tokens(call, &plan, &terms) : EXT_OK;
}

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
    .cpu = run,
    .gpu = EXT_GPU(run),
    .shape = emb_layernorm_grad_shape,
};
