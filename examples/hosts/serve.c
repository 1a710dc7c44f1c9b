/* Runs a saved bound op of one input and one output, with no Python in the process.
 *
 *   serve LIBRARY SAVED_OP WIDTH < rows > results
 *
 * LIBRARY is the op's library, and SAVED_OP a file with the bytes of `et.bind(...).to_bytes()`. It
 * reads rows of WIDTH binary float32 values, and writes the result for each in the same form.
 */
#include <ext_tensor/bound.h>
#include <sys/stat.h>

#include "../example.h"

/* Reads the whole file, and restores the bound op on the CPU. Gives NULL if that fails. */
static ext_bound *restore(const char *path) {
  struct stat file_info;
  FILE *file = fopen(path, "rb");
  char *bytes = file && fstat(fileno(file), &file_info) == 0 ? malloc(file_info.st_size + 1) : NULL;
  if (!bytes) {
    perror(path);
    exit(1);
  }
  ext_bound *layer = ext_bound_restore(bytes, fread(bytes, 1, file_info.st_size, file), ext_cpu());
  free(bytes);
  fclose(file);
  return layer;
}

int main(int argc, char **argv) {
  int64_t width = argc == 4 ? strtoll(argv[3], NULL, 10) : 0;
  if (width < 1) {
    fputs("usage: serve LIBRARY SAVED_OP WIDTH < rows > results\n", stderr);
    return 2;
  }
  require(ext_library_load(argv[1]) != NULL);
  ext_bound *layer = restore(argv[2]);
  require(layer != NULL);

  ext_tensor *x = ext_tensor_new(ext_cpu(), EXT_FLOAT32, 1, &width), *y = NULL;
  float *row = ext_tensor_mutable_data(x, EXT_FLOAT32);
  require(row != NULL);
  ext_arg input = ext_arg_tensor(NULL, x); /* with no name, it is the op's first free input */
  size_t bytes_read;
  while ((bytes_read = fread(row, 1, width * sizeof *row, stdin)) == width * sizeof *row) {
    /* The first call makes y, and the later ones write into it. */
    require(ext_bound_call(layer, 1, &input, 1, &y) == EXT_OK);
    const float *result = ext_tensor_data(y, EXT_FLOAT32);
    require(result != NULL);
    fwrite(result, sizeof *result, ext_tensor_size(y), stdout);
  }
  ext_tensor_release(y);
  ext_tensor_release(x);
  ext_bound_release(layer);
  if (bytes_read > 0) fputs("error: the input ends within a row\n", stderr);
  return bytes_read > 0;
}
