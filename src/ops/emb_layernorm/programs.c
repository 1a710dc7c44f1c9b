/* Runs the row programs of programs.h on either device, and compiles them for the CPU. */
#include <ext_tensor/rows_cpu.h>

#include "emb_layernorm.h"

#define real float
#include "programs.h"
#undef real

#define real double
#include "programs.h"

EXT_ROW_CONSTANTS(set_constants) {
  EXT_CONSTANT(INVERSE_WIDTH) = 1 / (double)ext_dim(call, "H");
  EXT_CONSTANT(EPS) = ext_attr_float(call, "eps");
}

#ifdef EXT_WITH_CUDA
extern const ext_row_kernel normalise_f16, normalise_bf16, normalise_f16_f32, normalise_bf16_f32,
    normalise_f32, normalise_f64;
extern const ext_row_kernel records_f16, records_bf16, records_f32, records_f64;
#endif

ext_status normalise_tokens(ext_call *call, const ext_gather *gather) {
  const ext_row_extras extras = {.gather = gather};
#ifdef EXT_WITH_CUDA
  if (ext_tensor_place(ext_output(call, "y")).kind == EXT_PLACE_GPU)
    return EXT_ROWS_GPU_WITH(call, normalise, set_constants, extras, &normalise_f16,
                             &normalise_bf16, &normalise_f16_f32, &normalise_bf16_f32,
                             &normalise_f32, &normalise_f64);
#endif
  if (gather->dtype == EXT_FLOAT64)
    return EXT_ROWS_CPU_WITH(call, normalise, double, set_constants, extras);
  return EXT_ROWS_CPU_WITH(call, normalise, float, set_constants, extras);
}

ext_status write_token_records(ext_call *call, const ext_gather *gather, ext_tensor *scale,
                               ext_tensor *records) {
  const ext_row_extras extras = {gather, scale, records, .overlaps_previous = true};
#ifdef EXT_WITH_CUDA
  if (ext_tensor_place(records).kind == EXT_PLACE_GPU)
    return EXT_ROWS_GPU_WITH(call, make_records, set_constants, extras, &records_f16, &records_bf16,
                             &records_f32, &records_f64);
#endif
  if (gather->dtype == EXT_FLOAT64)
    return EXT_ROWS_CPU_WITH(call, make_records, double, set_constants, extras);
  return EXT_ROWS_CPU_WITH(call, make_records, float, set_constants, extras);
}
