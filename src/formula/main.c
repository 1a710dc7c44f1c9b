/* The program that et.build and ext_add_op_library run:
 *
 *   ext_formula FILE.op FOLDER STEM    writes STEM.h, STEM.c and STEM.cu into FOLDER */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "formula.h"

enum { OUTPUT_COUNT = 3, PATH_BYTES = 4096 };

static _Noreturn void give_up(const char *path) {
  fprintf(stderr, "%s: %s\n", path, strerror(errno));
  exit(EXIT_FAILURE);
}

int main(int argc, char **argv) {
  static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  if (argc != 4 || strspn(argv[3], allowed) != strlen(argv[3])) {
    fputs("usage: ext_formula FILE.op FOLDER STEM, where STEM has only letters, digits and _\n",
          stderr);
    return EXIT_FAILURE;
  }
  static char text[MAX_FILE_BYTES + 1]; /* one more, to tell a file that is too large */
  FILE *input = fopen(argv[1], "rb");
  size_t size = input ? fread(text, 1, sizeof text, input) : 0;
  if (!input || ferror(input) || fclose(input) != 0) give_up(argv[1]);

  static const char *const suffixes[OUTPUT_COUNT] = {"h", "c", "cu"};
  char paths[OUTPUT_COUNT][PATH_BYTES];
  FILE *files[OUTPUT_COUNT];
  for (int i = 0; i < OUTPUT_COUNT; i++) {
    errno = ENAMETOOLONG;
    bool fits =
        snprintf(paths[i], PATH_BYTES, "%s/%s.%s", argv[2], argv[3], suffixes[i]) < PATH_BYTES;
    files[i] = fits ? fopen(paths[i], "w") : NULL;
    if (!files[i]) give_up(paths[i]);
  }
  const char *stages_name = strrchr(paths[0], '/') + 1;
  bool succeeded = formula_compile(
      argv[1], text, size, (formula_outputs){files[0], files[1], files[2], stages_name, stderr});
  for (int i = 0; i < OUTPUT_COUNT; i++) {
    if (ferror(files[i]) || fclose(files[i]) != 0) give_up(paths[i]);
    if (!succeeded) remove(paths[i]); /* or a build would take it as up to date */
  }
  return succeeded ? EXIT_SUCCESS : EXIT_FAILURE;
}
