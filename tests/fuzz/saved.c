/* Fuzzes the restoring of saved bound ops. An input is read as it is, and then again with its size
 * and checksum corrected, or no mutation would get past those checks. */
#include "arguments.h"
#include "base/crc32.h"
#include "bound/bound.h"
#include "bound/format.h"

static char *save(const ext_bound *bound, size_t size) {
  char *bytes = malloc(size);
  REQUIRE(ext_bound_saved_size(bound) == size && ext_bound_save(bound, bytes, size) == EXT_OK);
  return bytes;
}

static void check_round_trip(const ext_bound *bound) {
  size_t size = ext_bound_saved_size(bound);
  char *first = save(bound, size);
  ext_bound *again = ext_bound_restore(first, size, ext_cpu());
  REQUIRE(again);
  char *second = save(again, size);
  REQUIRE(memcmp(first, second, size) == 0);
  ext_bound_release(again);
  free(first);
  free(second);
}

/* Only of a built-in op, as some of the others have bugs on purpose. */
static void call(stream *s, const ext_bound *bound) {
  arguments a;
  ext_tensor *outputs[MOST_OUTPUTS] = {NULL};
  int count = bound->op->has_output_list ? next_byte(s) % MOST_OUTPUTS : op_output_count(bound->op);
  make_arguments(s, bound->op, bound->free_inputs, &a);
  release_outputs(ext_bound_call(bound, a.count, a.args, count, outputs), outputs);
  release_arguments(&a);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  ext_bound_release(ext_bound_restore(data, size, ext_cpu()));
  if (size < sizeof(saved_header) + WORD) return 0;

  char *bytes = memcpy(malloc(size), data, size);
  memcpy(bytes + offsetof(saved_header, size), &size, WORD);
  int64_t checksum = crc32_of(bytes, size - WORD);
  memcpy(bytes + size - WORD, &checksum, WORD);
  ext_bound *bound = ext_bound_restore(bytes, size, ext_cpu());
  free(bytes);
  if (!bound) return 0;

  check_round_trip(bound);
  /* The two words that were mended are free to say something else. */
  uint8_t choices[2 * WORD];
  memcpy(choices, data + offsetof(saved_header, size), WORD);
  memcpy(choices + WORD, data + size - WORD, WORD);
  if (strcmp(bound->op->library, "ext_tensor") == 0)
    call(&(stream){choices, choices + sizeof choices}, bound);
  ext_bound_release(bound);
  return 0;
}
