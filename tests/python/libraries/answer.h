/* The op `answer`, which gives the value of ANSWER, and so shows what went into its build. */
#include <ext_tensor.h>

static ext_status answer_cpu(ext_call *call) {
  *(int64_t *)ext_tensor_mutable_data(ext_output(call, "y"), EXT_INT64) = ANSWER;
  return EXT_OK;
}

EXT_OP(answer) = {NULL, NULL, NULL, "y: int64[]", NULL, answer_cpu, NULL, NULL, 0};
