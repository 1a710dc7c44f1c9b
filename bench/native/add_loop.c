/* A loop of adds, with which calls.py times the overhead of a call from C. The loop is itself an
 * op's kernel, so that it gets its tensors and a stream from Python. */
#include <ext_tensor/ops.h>

static ext_status add_repeatedly(ext_call *call) {
  const ext_tensor *x = ext_input(call, "x"), *y = ext_input(call, "y");
  ext_tensor *z = ext_output(call, "z");
  for (int64_t left = ext_attr_int(call, "calls"); left > 0; left--)
    EXT_TRY(ext_elementwise_add_into(z, x, y, -1));
  return EXT_OK;
}

EXT_OP(add_loop) = {
    .inputs = "x: float32[N], y: float32[N]",
    .attrs = "calls: int",
    .outputs = "z: float32[N]",
    .cpu = add_repeatedly,
    .gpu = add_repeatedly,
};
