/* The format of a saved bound op:
 *
 *   | magic | version | size | library's name | op's name | arguments ... | CRC-32 |
 *
 * docs/bound.md specifies it in full. Any change needs a new version number, and all older versions
 * must stay readable. */
#pragma once

#include <stdint.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words and elements are saved as held");

#define SAVED_MAGIC "EXTBOUND"

enum { SAVED_VERSION = 1, WORD = sizeof(int64_t) };

/* Every version starts with this header, and ends with a word that is the CRC-32 of all the bytes
 * before it. `size` counts all the bytes, with that word. */
typedef struct saved_header {
  char magic[WORD];
  int64_t version, size;
} saved_header;

/* The kind of a saved argument. A SAVED_NUMBER is a plain number that was passed for an input. */
typedef enum saved_kind {
  SAVED_TENSOR,
  SAVED_INT,
  SAVED_FLOAT,
  SAVED_STRING,
  SAVED_NUMBER
} saved_kind;

enum { SAVED_SINGLE = -1 }; /* the length of an argument that is not a list */
