/* The checksum of a saved bound op. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The CRC-32 of zlib and PNG, so that any language can check ours with one call. */
uint32_t crc32_of(const void *bytes, size_t size);
