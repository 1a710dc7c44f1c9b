/* Runs a saved bound op of one input and one output, with no Python in the process.
 *
 *   serve LIBRARY SAVED_OP WIDTH < rows > results
 *
 * It reads rows of WIDTH floats, and writes the result for each.
 */
#include <ext_tensor/bound.h>
#include <sys/stat.h>

#include "../example.h"

static ext_bound *restore(const char *path) {
  struct stat facts;
  FILE *file = fopen(path, "rb");
  char *bytes = file && fstat(fileno(file), &facts) == 0 ? malloc(facts.st_size + 1) : NULL;
  if (!bytes) perror(path), exit(1);
  ext_bound *layer = ext_bound_restore(bytes, fread(bytes, 1, facts.st_size, file), ext_cpu());
  free(bytes);
  fclose(file);
  return layer;
}

int main(int argc, char **argv) {
  int64_t width = argc == 4 ? strtoll(argv[3], NULL, 10) : 0;
  if (width < 1) return fputs("usage: serve LIBRARY SAVED_OP WIDTH < rows > results\n", stderr), 2;
  require(ext_library_load(argv[1]) != NULL);
  ext_bound *layer = restore(argv[2]);
  require(layer != NULL);

  ext_tensor *x = ext_tensor_new(ext_cpu(), EXT_FLOAT32, 1, &width), *y = NULL;
  float *row = ext_tensor_mutable_data(x, EXT_FLOAT32);
  require(row != NULL);
  ext_arg input = ext_arg_tensor(NULL, x);
  size_t count;
  while ((count = fread(row, 1, width * sizeof *row, stdin)) == width * sizeof *row) {
    require(ext_bound_call(layer, 1, &input, 1, &y) == EXT_OK); /* the first call makes y */
    const float *result = ext_tensor_data(y, EXT_FLOAT32);
    require(result != NULL);
    fwrite(result, sizeof *result, ext_tensor_size(y), stdout);
  }
  ext_tensor_release(y);
  ext_tensor_release(x);
  ext_bound_release(layer);
  if (count > 0) fputs("error: the input ends within a row\n", stderr);
  return count > 0;
}
