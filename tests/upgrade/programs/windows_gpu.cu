// The GPU kernel of windows.c.
#include <ext_tensor/cuda.cuh>

#include "windows.h"

// One thread does it all, as only the way in and out is under test.
__global__ void sum_windows(const int32_t *x, int64_t length, int64_t window, int64_t *totals,
                            int64_t *y, ext_fault_sink sink) {
  totals[0] = 0;
  for (int64_t i = 0; i < length; i++) {
    if (x[i] < 0) ext::report(sink, {{i, x[i]}});
    totals[i + 1] = totals[i] + x[i];
  }
  for (int64_t i = 0; i + window <= length; i++) y[i] = totals[i + window] - totals[i];
}

ext_status window_sums_gpu(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x");
  int64_t length = ext_dim(call, "L");
  auto *totals = static_cast<int64_t *>(ext_scratch(call, (length + 1) * sizeof(int64_t)));
  if (!totals) return ext_last_status();
  ext_fault_sink sink;
  EXT_TRY(ext_fault_sink_open(call, describe_negative, &sink));
  sum_windows<<<1, 1, 0, ext::stream_of(x)>>>(
      ext::data<int32_t>(x), length, ext_attr_int(call, "window"), totals,
      ext::mutable_data<int64_t>(ext_output(call, "y")), sink);
  return EXT_OK;
}
