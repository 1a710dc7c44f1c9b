/* The CPU's instruction set and memory. */
#pragma once

#include <ext_tensor/isa.h>

enum { CACHE_LINE = 64 };

/* Fails if EXT_TENSOR_ISA names an instruction set that is unknown, or that this CPU lacks. */
ext_status cpu_check_isa(void);

/* Aligned to a cache line, and not NULL for 0 bytes. Give it back with free. */
void *cpu_allocate(size_t bytes);

/* Asks that a block which is about to be written be faulted in as huge pages, if it is large. */
void cpu_ask_huge_pages(void *data, size_t bytes);

/* As memcpy, with non-temporal stores. They bypass the cache, so the CPU need not first read the
 * lines that it is about to overwrite. */
void cpu_copy_streaming(char *to, const char *from, size_t bytes);
