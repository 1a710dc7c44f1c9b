/* The version of the library that is loaded, which may be newer than a program's headers. */
#include <ext_tensor.h>

const char *ext_version(void) { return EXT_VERSION; }
