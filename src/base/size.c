/* The parts of size.h that hand a symbol to the host. */
#include "base/size.h"

#include <inttypes.h>

_Thread_local size_algebra *current_algebra;

bool size_has_algebra(void) { return current_algebra != NULL; }

int64_t size_ask(size_question question, int64_t a, int64_t b) {
  return current_algebra->answer(current_algebra, question, a, b);
}

ext_text text_of_size(int64_t size) {
  if (size_is_symbol(size)) return current_algebra->name(current_algebra, size);
  ext_text text = {""};
  text_append(&text, "%" PRId64, size);
  return text;
}
