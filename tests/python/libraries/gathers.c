/* Uses the row layer's gather, and misuses it. The declarations leave every check to the layer. */
#include <ext_tensor/rows_cpu.h>
#include <ext_tensor/shape.h>

#define real float
#include "gathers.h"

static ext_status same_as_like(ext_call *call) {
  const ext_tensor *like = ext_input(call, "like");
  ext_extent shape[EXT_MAX_NDIM];
  for (int d = 0; d < ext_tensor_ndim(like); d++) shape[d] = ext_extent_at(call, like, d);
  return ext_set_output_shape(call, "y", ext_tensor_ndim(like), shape);
}

static ext_status open_gather(ext_call *call, ext_gather *gather) {
  return ext_gather_open(call, "keys", "stores", ext_output(call, "y"), gather);
}

static ext_status look_up_on_cpu(ext_call *call) {
  ext_gather gather;
  EXT_TRY(open_gather(call, &gather));
  const ext_row_extras extras = {.gather = &gather};
  return EXT_ROWS_CPU_WITH(call, stores, float, NULL, extras);
}

#ifdef EXT_WITH_CUDA
extern const ext_row_kernel stores_f32;

static ext_status look_up_on_gpu(ext_call *call) {
  ext_gather gather;
  EXT_TRY(open_gather(call, &gather));
  const ext_row_extras extras = {.gather = &gather};
  return EXT_ROWS_GPU_WITH(call, stores, NULL, extras, &stores_f32);
}
#endif

EXT_OP(look_up) = {
    .doc = "Adds up the rows that keys pick from stores, and the shift.",
    .inputs =
        "like: shape T[*, H], keys: list(N) strided int16 | int32 | int64[*], "
        "stores: list(K) strided float16 | float32 | float64 | int32[*], shift: optional strided "
        "T[*]",
    .outputs = "y: strided T[*, H]",
    .types = "T: float16 | float32",
    .cpu = look_up_on_cpu,
    .gpu = EXT_GPU(look_up_on_gpu),
    .shape = same_as_like,
};

static ext_status survey(ext_call *call) {
  ext_gather gather;
  EXT_TRY(open_gather(call, &gather));
  const ext_row_extras extras = {.gather = &gather};
#ifdef EXT_WITH_CUDA
  extern const ext_row_kernel surveys_f32;
  if (ext_tensor_place(ext_output(call, "y")).kind == EXT_PLACE_GPU)
    return EXT_ROWS_GPU_WITH(call, surveys, NULL, extras, &surveys_f32);
#endif
  return EXT_ROWS_CPU_WITH(call, surveys, float, NULL, extras);
}

EXT_OP(survey) = {
    .doc = "Gives random draws, and each gathered row's argmax and its sum with weights of 0 to 4.",
    .inputs =
        "like: shape float32[..., H], keys: list(K) int64[*], stores: list(K) float32[_, H], "
        "seed: int64[]",
    .outputs = "y: float32[..., H], argmax: int64[...], moment: float32[...]",
    .cpu = survey,
    .gpu = EXT_GPU(survey),
};

/* Programs that can't run with a gather. They are refused before any stage is looked for. */
/* clang-format off */
EXT_ROW_PROGRAM(ungathered, "H", {EXT_ELEMENT_OUTPUT, "y", PASS_0})
EXT_ROW_PROGRAM(twice, "H",
  {EXT_GATHERED_INPUT, NULL, PASS_0}, {EXT_GATHERED_INPUT, NULL, PASS_0})
EXT_ROW_PROGRAM(column_sum, "H",
  {EXT_GATHERED_INPUT, NULL, PASS_0}, {EXT_COLUMN_OUTPUT, "y", PASS_0})
EXT_ROW_PROGRAM(broadcast_sum, "H",
  {EXT_GATHERED_INPUT, NULL, PASS_0}, {EXT_BROADCAST_OUTPUT, "y", PASS_0})
EXT_ROW_PROGRAM(other_width, "K", {EXT_GATHERED_INPUT, NULL, PASS_0})
EXT_ROW_PROGRAM(no_width, NULL, {EXT_GATHERED_INPUT, NULL, PASS_0})
/* clang-format on */

/* In the order of the attribute's choices. */
enum {
  UNGATHERED,
  TWICE,
  COLUMN_SUM,
  BROADCAST_SUM,
  OTHER_WIDTH,
  NO_WIDTH,
  NO_GATHER,
  NULL_LIKE,
  UNKNOWN_NAME
};

static ext_status misuse(ext_call *call) {
  ext_gather gather;
  EXT_TRY(open_gather(call, &gather));
  const ext_row_extras extras = {.gather = &gather};
  switch (ext_attr_int(call, "how")) {
    case UNGATHERED: return EXT_ROWS_CPU_WITH(call, ungathered, float, NULL, extras);
    case TWICE: return EXT_ROWS_CPU_WITH(call, twice, float, NULL, extras);
    case COLUMN_SUM: return EXT_ROWS_CPU_WITH(call, column_sum, float, NULL, extras);
    case BROADCAST_SUM: return EXT_ROWS_CPU_WITH(call, broadcast_sum, float, NULL, extras);
    case OTHER_WIDTH: return EXT_ROWS_CPU_WITH(call, other_width, float, NULL, extras);
    case NO_WIDTH: return EXT_ROWS_CPU_WITH(call, no_width, float, NULL, extras);
    case NO_GATHER: return EXT_ROWS_CPU(call, stores, float, NULL);
    case NULL_LIKE: return ext_gather_open(call, "keys", "stores", NULL, &gather);
    default: return ext_gather_open(call, "keys", "tables", ext_output(call, "y"), &gather);
  }
}

EXT_OP(misuses) = {
    .inputs = "like: shape float32[..., H], keys: list(K) int64[*], stores: list(K) float32[_, H]",
    .attrs =
        "how: ungathered | twice | column_sum | broadcast_sum | other_width | no_width | no_gather "
        "| null_like | unknown_name",
    .outputs = "y: float32[..., H]",
    .cpu = misuse,
};
