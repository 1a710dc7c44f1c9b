/* A saved bound op. docs/bound.md specifies the format; a change to it needs a new version, and the
 * reading of every older one stays. */
#pragma once

#include <stdint.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words and elements are saved as held");

#define SAVED_MAGIC "EXTBOUND"

enum { SAVED_VERSION = 1, WORD = sizeof(int64_t) };

/* Every version starts with this, and ends in a word that is the CRC-32 of all before it. */
typedef struct saved_header {
  char magic[WORD];
  int64_t version, size;
} saved_header;

typedef enum saved_kind {
  SAVED_TENSOR,
  SAVED_INT,
  SAVED_FLOAT,
  SAVED_STRING,
  SAVED_NUMBER
} saved_kind;

enum { SAVED_SINGLE = -1 }; /* in place of a list's length */
