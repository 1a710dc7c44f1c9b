/* linked_ops [LIBRARY] prints what three ops give for 2: one built in, and two of the library
 * probe, which is loaded if it is named, and else must be linked in. */
#include <ext_tensor.h>

/* The runtime has a function of this name too, which must stay its own. */
int tensor_init(void) { return 2; }

static bool print_result(const char *name, int arg_count, const ext_arg *args) {
  const ext_op *op = ext_op_find(name);
  ext_tensor *y = NULL;
  if (!op || ext_op_call(op, arg_count, args, 1, &y) != EXT_OK) return false;
  printf("%g ", *(const float *)ext_tensor_data(y, EXT_FLOAT32));
  ext_tensor_release(y);
  return true;
}

int main(int argc, char **argv) {
  ext_tensor *x = ext_tensor_new(ext_cpu(), EXT_FLOAT32, 0, NULL);
  ext_arg args[] = {ext_arg_tensor(NULL, x), ext_arg_tensor(NULL, x)};
  bool done = (argc < 2 || ext_library_load(argv[1])) &&
              ext_tensor_fill(x, tensor_init()) == EXT_OK &&
              print_result("elementwise_add", 2, args) && print_result("probe.affine", 1, args) &&
              print_result("probe.twice", 1, args);
  if (!done) fprintf(stderr, "%s\n", ext_last_error());
  ext_tensor_release(x);
  return !done;
}
