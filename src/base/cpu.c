/* Chooses the instruction set for CPU kernels when the library loads, and allocates and copies CPU
 * memory. */
#include "base/cpu.h"

#include <ext_tensor/simd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>

#include "base/error.h"

static const char *const isa_names[] = {"baseline", "avx2", "avx512"};
static ext_isa best_isa, chosen_isa;
static ext_text refused_isa; /* a value of EXT_TENSOR_ISA that can't be used, or "" */

static ext_isa detect_isa(void) {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return EXT_ISA_BASELINE;
  }
  bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl");
  return avx512 ? EXT_ISA_AVX512 : EXT_ISA_AVX2;
#else
  return EXT_ISA_BASELINE;
#endif
}

__attribute__((constructor)) static void choose_isa(void) {
  chosen_isa = best_isa = detect_isa();
  const char *wanted = getenv("EXT_TENSOR_ISA");
  if (!wanted || !*wanted) return;
  for (ext_isa isa = EXT_ISA_BASELINE; isa <= best_isa; isa++) {
    if (strcasecmp(wanted, isa_names[isa]) == 0) {
      chosen_isa = isa;
      return;
    }
  }
  text_append(&refused_isa, "%s", wanted);
}

ext_isa ext_cpu_isa(void) { return chosen_isa; }

const char *ext_isa_name(ext_isa isa) {
  return (unsigned)isa <= EXT_ISA_AVX512 ? isa_names[isa] : "invalid";
}

ext_status cpu_check_isa(void) {
  if (!refused_isa.chars[0]) return EXT_OK;
  return ext_fail(
      EXT_RUNTIME_ERROR,
      "EXT_TENSOR_ISA is '%s', but must be baseline, avx2 or avx512, and this CPU goes up to %s",
      refused_isa.chars, isa_names[best_isa]);
}

/* The first write to each 4 KB page is a page fault, which costs more than filling the page. So
 * large blocks ask for huge pages. A block of twice that size holds a whole one wherever
 * it starts. */
enum { HUGE_PAGE = 2 << 20, LARGE_BLOCK = 2 * HUGE_PAGE };

void cpu_ask_huge_pages(void *data, size_t bytes) {
  if (bytes < LARGE_BLOCK) return;
  size_t skipped = -(uintptr_t)data % HUGE_PAGE;
  madvise((char *)data + skipped, (bytes - skipped) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
}

void *cpu_allocate(size_t bytes) {
  void *data = NULL;
  if (posix_memalign(&data, bytes < LARGE_BLOCK ? CACHE_LINE : HUGE_PAGE, bytes ? bytes : 1) != 0) {
    error_no_memory(bytes);
    return NULL;
  }
  cpu_ask_huge_pages(data, bytes);
  return data;
}

void cpu_copy_streaming(char *to, const char *from, size_t bytes) {
  /* The hardware prefetcher stops at the end of each page. Reading four parts of the block side by
   * side keeps memory busy while one of them starts a new page. */
  const size_t parts = 4;
  size_t head = -(uintptr_t)to % CACHE_LINE < bytes ? -(uintptr_t)to % CACHE_LINE : bytes;
  size_t part = (bytes - head) / (parts * CACHE_LINE) * CACHE_LINE, end = head + parts * part;
  memcpy(to, from, head);
  for (size_t first = head; first < head + part; first += CACHE_LINE) {
    for (size_t line = first; line < end; line += part) {
      for (size_t at = line; at < line + CACHE_LINE; at += EXT_VECTOR_BYTES) {
        ext_u32v vector;
        memcpy(&vector, from + at, sizeof vector);
        ext_vector_stream(to + at, vector);
      }
    }
  }
  ext_finish_streaming();
  memcpy(to + end, from + end, bytes - end);
}
