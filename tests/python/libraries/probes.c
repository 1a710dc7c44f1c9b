/* CPU ops that tell what a kernel was given, or that misbehave. The C tests load these too. */
#include <ext_tensor.h>
#include <ext_tensor/shape.h>
#include <inttypes.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static ext_status write_zeros(ext_call *call) { return ext_tensor_fill(ext_output(call, "y"), 0); }

static int64_t *integers_of(ext_call *call, const char *name) {
  return ext_tensor_mutable_data(ext_output(call, name), EXT_INT64);
}

/* ---- Tensors --------------------------------------------------------------------------------- */

static ext_status addresses_cpu(ext_call *call) {
  const char *names[] = {"plain", "strided", "shape"};
  for (int i = 0; i < 3; i++)
    integers_of(call, "y")[i] =
        (intptr_t)ext_tensor_strided_data(ext_input(call, names[i]), EXT_FLOAT32);
  return EXT_OK;
}

EXT_OP(addresses) = {
    .inputs = "plain: float32[*], strided: strided float32[*], shape: shape float32[*]",
    .outputs = "y: int64[3]",
    .cpu = addresses_cpu,
};

static ext_status presence_cpu(ext_call *call) {
  int64_t seen[] = {
      ext_input(call, "one") != NULL,   ext_dim(call, "M"), ext_type(call, "U") != EXT_NO_DTYPE,
      ext_inputs(call, "many") != NULL, ext_dim(call, "K"), ext_output(call, "written") != NULL};
  memcpy(integers_of(call, "y"), seen, sizeof seen);
  return EXT_OK;
}

EXT_OP(presence) = {
    .inputs = "one: optional U[M], many: list(K) optional any[*], written: optional mut any[*]",
    .outputs = "y: int64[6]",
    .types = "U: int8 | float32",
    .cpu = presence_cpu,
};

EXT_OP(scaled) = {
    .inputs = "scale: T | float32[], x: T[N]",
    .outputs = "y: T[N]",
    .types = "T: float16 | float32",
    .cpu = write_zeros,
};

EXT_OP(converted) = {
    .inputs = "x: any[...]",
    .attrs = "dtype: O = float16",
    .outputs = "y: O[...]",
    .types = "O: float16 | int32",
    .cpu = write_zeros,
};

EXT_OP(flattened) = {
    .inputs = "ids: any[B], x: any[B * K], weight: optional any[K], table: optional any[K + R]",
    .outputs = "y: float32[B, K]",
    .cpu = write_zeros,
};

static ext_status windows_shape(ext_call *call) {
  const int64_t *window = ext_attr_ints(call, "window");
  ext_extent stride = ext_extent_of(ext_attr_int(call, "stride"));
  ext_extent shape[3] = {
      [2] = ext_extent_mul(call, ext_extent_of(window[0]), ext_extent_of(window[1]))};
  for (int d = 0; d < 2; d++) {
    ext_extent length = ext_extent_at(call, ext_input(call, "x"), d);
    ext_extent room = ext_extent_add(call, length, ext_extent_of(-window[d]));
    shape[d] = ext_extent_add(call, ext_extent_div(call, room, stride), ext_extent_of(1));
  }
  return ext_set_output_shape(call, "y", 3, shape);
}

EXT_OP(windows) = {
    .inputs = "x: shape float32[*]",
    .attrs = "window: list(2) int = [3, 3], stride: int = 1",
    .outputs = "y: float32[*]",
    .cpu = write_zeros,
    .shape = windows_shape,
};

static ext_status fill_wanted_cpu(ext_call *call) {
  ext_tensor *first = ext_output(call, "first"), *const *pair = ext_outputs(call, "pair");
  if (first) EXT_TRY(ext_tensor_fill(first, 1));
  for (int k = 0; k < 2; k++) {
    if (pair[k]) EXT_TRY(ext_tensor_fill(pair[k], 2 + k));
  }
  return ext_tensor_fill(ext_output(call, "wanted"), !!first + !!pair[0] + !!pair[1]);
}

EXT_OP(fill_wanted) = {
    .inputs = "x: float32[N]",
    .outputs = "first: optional float32[N], pair: list(2) optional float32[N], wanted: int64[]",
    .cpu = fill_wanted_cpu,
};

/* ---- Gradients ------------------------------------------------------------------------------- */

EXT_OP(total) = {
    .inputs = "xs: list(N) T[*], bias: optional T | float32[_]",
    .outputs = "y: T[]",
    .types = "T: float32 | float64",
    .cpu = write_zeros,
};

static ext_status total_grad_cpu(ext_call *call) {
  ext_tensor *const *xs_grad = ext_outputs(call, "xs_grad"),
                    *bias_grad = ext_output(call, "bias_grad");
  for (int64_t k = 0; k < ext_dim(call, "N"); k++) {
    if (xs_grad[k]) EXT_TRY(ext_tensor_fill(xs_grad[k], 1));
  }
  return bias_grad ? ext_tensor_fill(bias_grad, 2) : EXT_OK;
}

EXT_OP(total_grad) = {
    .inputs = "xs: list(N) shape T[*], y_grad: T[], bias: optional shape T | float32[_]",
    .outputs = "xs_grad: list(N) optional T[*], bias_grad: optional T | float32[*]",
    .types = "T: float32 | float64",
    .cpu = total_grad_cpu,
};

/* ---- Attributes ------------------------------------------------------------------------------ */

static ext_status echo_cpu(ext_call *call) {
  char text[1024];
  FILE *file = fmemopen(text, sizeof text, "w");
  fprintf(file, "%d %" PRId64 " %g %s %s %s", ext_attr_bool(call, "flag"), ext_attr_int(call, "n"),
          ext_attr_float(call, "limit"), ext_attr_string(call, "label"),
          ext_dtype_name(ext_attr_dtype(call, "dtype")), ext_attr_string(call, "mode"));
  for (int k = 0; k < 2; k++) fprintf(file, " %g", ext_attr_floats(call, "bounds")[k]);
  for (int64_t k = 0; k < ext_dim(call, "W"); k++)
    fprintf(file, " <%s>", ext_attr_strings(call, "words")[k]);
  for (int64_t k = 0; k < ext_dim(call, "M"); k++)
    fprintf(file, " %" PRId64 "/%" PRId64, ext_attr_ints(call, "modes")[k],
            ext_attr_ints(call, "flags")[k]);
  int64_t length = ftell(file);
  fclose(file);
  EXT_TRY(ext_tensor_reshape(ext_output(call, "text"), 1, &length));
  memcpy(ext_tensor_mutable_data(ext_output(call, "text"), EXT_UINT8), text, (size_t)length);
  return EXT_OK;
}

EXT_OP(echo) = {
    .doc = "Gives its attributes back as text.\n\nIts defaults are naïve.",
    .attrs =
        "flag: bool = true, n: int = -9223372036854775808, limit: float = inf, "
        "label: string = 'é, \"=\\)', dtype: O = BFloat16, mode: sum | average/mean = MEAN, "
        "bounds: list(2) float = [-inf, 1], words: list(W <= 3) string = ['a', '', 'b]'], "
        "modes: list(M) up | down = [], flags: list(M) bool = []",
    .outputs = "text: uint8[?]",
    .types = "O: any",
    .cpu = echo_cpu,
};

EXT_OP(late_required) = {
    .doc = "Written in Latin-1: caf\xe9.",
    .inputs = "bias: optional float32[N], x: float32[N]",
    .attrs = "fill: float = nan, count: int",
    .outputs = "y: float32[N, count]",
    .cpu = write_zeros,
    .flags = EXT_OP_NONDETERMINISTIC,
};

/* ---- Sizes that only the kernel knows -------------------------------------------------------- */

enum {
  FILL,
  IDLE,
  NO_DATA,
  BREAK_DIM,
  BREAK_RANK,
  DATA_FIRST,
  RESHAPE_AGAIN,
  OTHER_DTYPE,
  FAIL_LATE,
  SLIP_LATE
};

static ext_status open_rows_cpu(ext_call *call) {
  ext_tensor *y = ext_output(call, "y");
  int64_t how = ext_attr_int(call, "how"), rows = ext_attr_int(call, "rows");
  int64_t shape[] = {rows, ext_dim(call, "N") + (how == BREAK_DIM)};
  if (how == IDLE) return EXT_OK;
  if (how == DATA_FIRST) ext_tensor_mutable_data(y, EXT_FLOAT32);
  EXT_TRY(ext_tensor_reshape(y, how == BREAK_RANK ? 1 : 2, shape));
  if (how == NO_DATA) return EXT_OK;
  if (!ext_tensor_mutable_data(y, how == OTHER_DTYPE ? EXT_INT32 : EXT_FLOAT32))
    return ext_last_status();
  if (how == RESHAPE_AGAIN) return ext_tensor_reshape(y, 2, (int64_t[]){shape[1], rows});
  if (how == FAIL_LATE) return ext_fail(EXT_OUT_OF_RANGE, "it went wrong late");
  if (how == SLIP_LATE) ext_input(call, "misspelt");
  return ext_tensor_fill(y, 7);
}

EXT_OP(open_rows) = {
    .inputs = "x: float32[N]",
    .attrs =
        "rows: int, how: fill | idle | no_data | break_dim | break_rank | data_first | "
        "reshape_again | other_dtype | fail_late | slip_late = fill",
    .outputs = "y: float32[?, N]",
    .cpu = open_rows_cpu,
};

/* Makes the count odd, and waits for another thread to make it even. */
static ext_status take_turn(ext_call *call) {
  enum { PATIENCE_SECONDS = 60 }; /* only so that a failure is not a hang */
  _Atomic int64_t *turns = (_Atomic int64_t *)integers_of(call, "turns");
  ++*turns;
  for (time_t start = time(NULL); *turns % 2; sched_yield()) {
    if (time(NULL) - start > PATIENCE_SECONDS)
      return ext_fail(EXT_RUNTIME_ERROR, "no other thread ran");
  }
  return EXT_OK;
}

static ext_status take_turns_cpu(ext_call *call) {
  EXT_TRY(take_turn(call));
  EXT_TRY(ext_tensor_reshape(ext_output(call, "y"), 1, (int64_t[]){3}));
  EXT_TRY(ext_tensor_fill(ext_output(call, "y"), 7));
  return take_turn(call);
}

EXT_OP(take_turns) = {
    .doc = "Waits for another thread both before and after it asks for its output.",
    .inputs = "load: float32[_], turns: mut int64[1]",
    .outputs = "y: float32[?]",
    .cpu = take_turns_cpu,
};

/* ---- State ----------------------------------------------------------------------------------- */

static atomic_int live_counters;

static void *make_counter(ext_call *call) {
  if (ext_attr_bool(call, "unmakeable")) {
    ext_fail(EXT_OUT_OF_MEMORY, "no counter can be made");
    return NULL;
  }
  live_counters++;
  return calloc(1, sizeof(int));
}

static void destroy_counter(void *counter) {
  free(counter);
  live_counters--;
}

static ext_status count_calls_cpu(ext_call *call) {
  int *counter = ext_state(call, make_counter, destroy_counter);
  return counter ? ext_tensor_fill(ext_output(call, "y"), ++*counter) : ext_last_status();
}

static ext_status counters_cpu(ext_call *call) {
  return ext_tensor_fill(ext_output(call, "y"), live_counters);
}

EXT_OP(count_calls) = {
    .attrs = "unmakeable: bool = false", .outputs = "y: int64[]", .cpu = count_calls_cpu};
EXT_OP(count_along) = {
    .attrs = "unmakeable: bool = false", .outputs = "y: int64[]", .cpu = count_calls_cpu};
EXT_OP(counters) = {.outputs = "y: int64[]", .cpu = counters_cpu};

/* ---- Other mistakes -------------------------------------------------------------------------- */

static ext_status slip_in_range(int64_t begin, int64_t end, void *call) {
  (void)begin, (void)end;
  ext_dim(call, "misspelt");
  return EXT_OK;
}

enum {
  NO_MESSAGE,
  SLIP_IN_LOOP,
  OUTPUT_IN_RULE,
  RULE_IN_KERNEL,
  RULE_BREAKS_DIM,
  HUGE_SCRATCH,
  GROW_MUT
};

static ext_status misbehave_shape(ext_call *call) {
  int64_t how = ext_attr_int(call, "how");
  if (how == OUTPUT_IN_RULE) ext_output(call, "x");
  ext_extent size = ext_extent_of(99);
  return how == RULE_BREAKS_DIM ? ext_set_output_shape(call, "y", 1, &size) : EXT_OK;
}

static ext_status misbehave_cpu(ext_call *call) {
  switch (ext_attr_int(call, "how")) {
    case NO_MESSAGE: return EXT_INVALID_ARGUMENT;
    case SLIP_IN_LOOP: return ext_parallel_for(1000, 1, slip_in_range, call);
    case RULE_IN_KERNEL: return ext_set_output_shape(call, "y", 0, NULL);
    case HUGE_SCRATCH: ext_scratch(call, SIZE_MAX / 64); return EXT_OK;
    case GROW_MUT: return ext_tensor_reshape(ext_output(call, "x"), 1, (int64_t[]){99});
    default: return EXT_OK;
  }
}

EXT_OP(misbehave) = {
    .inputs = "x: mut float32[N]",
    .attrs =
        "how: no_message | slip_in_loop | output_in_rule | rule_in_kernel | rule_breaks_dim | "
        "huge_scratch | grow_mut",
    .outputs = "y: float32[N]",
    .cpu = misbehave_cpu,
    .shape = misbehave_shape,
};
