/* Runs the layer that norms.py saved on one row, with no Python in the process. */
#include <ext_tensor/bound.h>
#include <stdio.h>

static int fail(void) { return fprintf(stderr, "%s\n", ext_last_error()), 1; }

int main(void) {
  char saved[4096];
  FILE *file = fopen("layer.bound", "rb");
  if (!file) return perror("layer.bound"), 1;
  size_t size = fread(saved, 1, sizeof saved, file);
  fclose(file);

  if (!ext_library_load("./libnorms.so")) return fail();
  ext_bound *layer = ext_bound_restore(saved, size, ext_cpu());
  if (!layer) return fail();

  ext_tensor *x = ext_tensor_new(ext_cpu(), EXT_FLOAT32, 1, (int64_t[]){4}), *y = NULL;
  if (!x || ext_tensor_fill(x, 5) != EXT_OK) return fail();
  ext_arg input = ext_arg_tensor("x", x);
  if (ext_bound_call(layer, 1, &input, 1, &y) != EXT_OK) return fail();
  const float *row = ext_tensor_data(y, EXT_FLOAT32);
  printf("%.3f %.3f %.3f %.3f\n", row[0], row[1], row[2], row[3]);

  ext_tensor_release(y);
  ext_tensor_release(x);
  ext_bound_release(layer);
  return 0;
}
