/* Ops whose results a compiler can size: one has none, and one tells its attributes. */
#include <ext_tensor.h>
#include <inttypes.h>
#include <string.h>

static ext_status check_positive_cpu(ext_call *call) {
  const float *x = ext_tensor_data(ext_input(call, "x"), EXT_FLOAT32);
  for (int64_t i = 0; i < ext_dim(call, "N"); i++) {
    if (x[i] <= 0) return ext_fail(EXT_INVALID_ARGUMENT, "x holds %g", x[i]);
  }
  return EXT_OK;
}

EXT_OP(check_positive) = {.inputs = "x: float32[N]", .cpu = check_positive_cpu};

static ext_status tell_cpu(ext_call *call) {
  char *text = ext_tensor_mutable_data(ext_output(call, "text"), EXT_UINT8);
  FILE *file = fmemopen(memset(text, 0, 256), 256, "w");
  fprintf(file, "%d %" PRId64 " %.17g <%s> %s %s", ext_attr_bool(call, "flag"),
          ext_attr_int(call, "n"), ext_attr_float(call, "limit"), ext_attr_string(call, "label"),
          ext_dtype_name(ext_attr_dtype(call, "dtype")), ext_attr_string(call, "mode"));
  for (int64_t k = 0; k < ext_dim(call, "K"); k++) {
    fprintf(file, " %g <%s> %" PRId64 " %" PRId64 " %" PRId64, ext_attr_floats(call, "bounds")[k],
            ext_attr_strings(call, "words")[k], ext_attr_ints(call, "modes")[k],
            ext_attr_ints(call, "flags")[k], ext_attr_ints(call, "counts")[k]);
  }
  fclose(file);
  return EXT_OK;
}

EXT_OP(tell) = {
    .inputs = "beside: shape any[*]",
    .attrs =
        "flag: bool = true, n: int = -9223372036854775808, limit: float = inf, "
        "label: string = '', dtype: O = BFloat16, mode: sum | average/mean = MEAN, "
        "bounds: list(K) float = [], words: list(K) string = [], modes: list(K) up | down = [], "
        "flags: list(K) bool = [], counts: list(K) int = []",
    .outputs = "text: uint8[256]",
    .types = "O: any",
    .cpu = tell_cpu,
};
