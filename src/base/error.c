/* Each thread's latest error, and the short texts from which messages are built. Nothing here
 * allocates, so running out of memory can be reported too. */
#include "base/error.h"
#include "base/size.h"

#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

static _Thread_local ext_status last_status;
_Thread_local unsigned error_count;
static _Thread_local char last_message[ERROR_CAPACITY];

const char *ext_last_error(void) { return last_message; }
ext_status ext_last_status(void) { return last_status; }

ext_status ext_fail(ext_status status, const char *format, ...) {
  char message[ERROR_CAPACITY] = "failed with no message"; /* an argument may be last_message */
  va_list arguments;
  va_start(arguments, format);
  if (format) vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  memcpy(last_message, message, sizeof message);
  error_count++;
  return last_status = status;
}

ext_status error_prefix(const char *context) {
  return ext_fail(last_status, "%s: %s", context, last_message);
}

ext_status error_null(const char *function, const char *argument) {
  return ext_fail(EXT_INVALID_ARGUMENT, "%s: %s is NULL", function, argument);
}

ext_status error_no_memory(size_t bytes) {
  return ext_fail(EXT_OUT_OF_MEMORY, "out of memory: can't allocate %zu bytes on cpu", bytes);
}

void text_append(ext_text *text, const char *format, ...) {
  size_t used = strlen(text->chars), room = sizeof text->chars - used;
  va_list arguments;
  va_start(arguments, format);
  size_t wanted = (size_t)vsnprintf(text->chars + used, room, format, arguments);
  va_end(arguments);
  if (wanted >= room) memcpy(text->chars + sizeof text->chars - sizeof "...", "...", sizeof "...");
}

ext_text text_of_dims(int ndim, const int64_t *dims) {
  ext_text text = {"["};
  for (int d = 0; d < ndim; d++)
    text_append(&text, "%s%s", d ? ", " : "", text_of_size(dims[d]).chars);
  text_append(&text, "]");
  return text;
}

ext_text text_of_place(ext_place place) {
  if (place.kind == EXT_PLACE_CPU) return (ext_text){"cpu"};
  ext_text text = {""};
  text_append(&text, "cuda:%d", place.index);
  return text;
}
