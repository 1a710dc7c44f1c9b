/* call_op LIBRARY OP prints what the op gives for 2. */
#include <ext_tensor.h>

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  ext_tensor *x = ext_tensor_new(ext_cpu(), EXT_FLOAT32, 0, NULL), *y = NULL;
  ext_arg arg = ext_arg_tensor("x", x);
  const ext_library *library = ext_library_load(argv[1]);
  const ext_op *op = library ? ext_library_find(library, argv[2]) : NULL;
  bool done = op && ext_tensor_fill(x, 2) == EXT_OK && ext_op_call(op, 1, &arg, 1, &y) == EXT_OK;
  if (done) {
    printf("%g\n", *(const float *)ext_tensor_data(y, EXT_FLOAT32));
  } else {
    fprintf(stderr, "%s\n", ext_last_error());
  }
  ext_tensor_release(x);
  ext_tensor_release(y);
  return !done;
}
