/* Calls each part of the C API that passes a struct or an enum, and prints what it gets. Its
 * argument is the op library. */
#include <ext_tensor/bound.h>
#include <ext_tensor/ops.h>
#include <stdlib.h>

static void require(bool succeeded) {
  if (succeeded) return;
  fprintf(stderr, "%s\n", ext_last_error());
  exit(1);
}

/* Prints the values, and releases the tensor. */
static void show(const char *title, ext_tensor *tensor) {
  require(tensor != NULL);
  ext_tensor *dense = ext_tensor_copy_to(tensor, ext_cpu());
  ext_tensor *doubles = ext_tensor_cast(dense, EXT_FLOAT64);
  const double *values = ext_tensor_data(doubles, EXT_FLOAT64);
  require(values != NULL);
  printf("%s: %s", title, ext_dtype_name(ext_tensor_dtype(tensor)));
  for (int64_t i = 0; i < ext_tensor_size(tensor); i++) printf(" %g", values[i]);
  printf("\n");
  ext_tensor_release(doubles);
  ext_tensor_release(dense);
  ext_tensor_release(tensor);
}

static void say(void *text) { puts(text); }

static void use_tensors(const ext_tensor *x) {
  show("view", ext_tensor_view(x, 2, (int64_t[]){3, 2}, (int64_t[]){1, 3}, 0));
  show("dlpack", ext_tensor_from_dlpack(ext_tensor_to_dlpack(x)));
  ext_memory memory = {(int16_t[]){1, 0, 2, 0, 3}, (int64_t[]){2}, true, say, "deleted"};
  ext_tensor *wrapped = ext_tensor_wrap(ext_cpu(), EXT_INT16, 1, (int64_t[]){3}, memory);
  require(ext_tensor_fill(wrapped, 0) == EXT_BAD_BUFFER);
  show("wrapped", wrapped);
}

static void call_typed_ops(const ext_tensor *x, const ext_tensor *alpha) {
  show("prelu", ext_prelu(x, alpha, "channel", "NCHW"));
  ext_tensor *out = ext_tensor_new(ext_cpu(), EXT_FLOAT32, 2, (int64_t[]){2, 3});
  require(ext_tensor_fill(out, 1) == EXT_OK);
  require(ext_elementwise_sub_into(out, out, x, -1) == EXT_OK);
  show("sub_into", out);
}

static void call_by_name(const char *path) {
  const ext_op *op = ext_library_find(ext_library_load(path), "window_sums");
  ext_memory counts = {.data = (int32_t[]){1, 2, 3, 4}};
  ext_tensor *x = ext_tensor_wrap(ext_cpu(), EXT_INT32, 1, (int64_t[]){4}, counts), *y = NULL;
  ext_arg args[] = {ext_arg_tensor(NULL, x), ext_arg_int("window", 3)};
  require(ext_op_call(op, 2, args, 1, &y) == EXT_OK);
  show("window_sums", y);
  ext_tensor_release(x);
}

static void use_a_bound_op(const ext_tensor *x, const ext_tensor *alpha) {
  ext_arg fixed[] = {ext_arg_tensor("alpha", alpha), ext_arg_string("mode", "channel")};
  ext_bound *first = ext_bind(ext_op_find("prelu"), 2, fixed);
  char saved[512];
  require(ext_bound_save(first, saved, sizeof saved) == EXT_OK);
  ext_bound *bound = ext_bound_restore(saved, ext_bound_saved_size(first), ext_cpu());
  ext_arg input = ext_arg_tensor(ext_bound_input(bound, 0), x);
  ext_tensor *y = NULL;
  require(ext_bound_call(bound, 1, &input, 1, &y) == EXT_OK);
  show("bound", y);
  ext_bound_release(bound);
  ext_bound_release(first);
}

/* An expression here is the address of its value. */
static int64_t value_of(ext_size size) {
  return size.expression ? *(const int64_t *)size.expression : size.number;
}

static const void *add(void *sum, char operation, ext_size a, ext_size b) {
  *(int64_t *)sum = value_of(a) + value_of(b) * (operation == '-' ? -1 : 1);
  return sum;
}

static void infer_a_shape(void) {
  ext_bound *bound = ext_bind(ext_op_find("old.window_sums"), 0, NULL);
  int64_t length = 10, sum = 0;
  ext_algebra algebra = {add, NULL, &sum};
  ext_form x = {"x", EXT_INT32, 1, {{0, &length}}}, y;
  require(ext_bound_infer(bound, &algebra, 1, &x, 1, &y) == EXT_OK);
  printf("%s: %s [%d]\n", y.name, ext_dtype_name(y.dtype), (int)value_of(y.shape[0]));
  ext_bound_release(bound);
}

int main(int argc, char **argv) {
  require(argc == 2);
  ext_tensor *x = ext_tensor_new(ext_cpu(), EXT_FLOAT32, 1, (int64_t[]){6});
  require(ext_tensor_reshape(x, 2, (int64_t[]){2, -1}) == EXT_OK);
  float *values = ext_tensor_mutable_data(x, EXT_FLOAT32);
  for (int i = 0; i < 6; i++) values[i] = (float)i - 4;
  ext_memory slopes = {.data = (float[]){0.5F, 2, 3}};
  ext_tensor *alpha = ext_tensor_wrap(ext_cpu(), EXT_FLOAT32, 1, (int64_t[]){3}, slopes);

  use_tensors(x);
  call_typed_ops(x, alpha);
  call_by_name(argv[1]);
  use_a_bound_op(x, alpha);
  infer_a_shape();
  ext_tensor_release(alpha);
  ext_tensor_release(x);
}
