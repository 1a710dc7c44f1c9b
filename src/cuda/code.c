/* Finds out which GPUs a loaded library has code for, to say so where CUDA only says that it has
 * "no kernel image". CUDA has no call for that, so this reads the containers ("fat binaries") in
 * which nvcc stores each file's kernels. It only words messages, and never decides what runs. */
#include <link.h>
#include <string.h>

#include "base/error.h"
#include "cuda/gpu.h"

/* A container is this header, and then an entry for each architecture. */
typedef struct container {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t content_bytes;
} container;

typedef struct entry {
  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t content_bytes;
  uint32_t unread[3];
  uint32_t architecture; /* a compute capability, such as 90 */
} entry;

static const uint32_t container_magic = 0xBA55ED50;

/* Machine code runs on GPUs of its own major version. The driver compiles PTX for any later GPU. */
enum { PTX = 1, MACHINE_CODE = 2, KINDS, ARCHITECTURES = 256 };

typedef struct gpu_code {
  uintptr_t library; /* an address within it */
  bool has[KINDS][ARCHITECTURES];
} gpu_code;

static void note_entries(gpu_code *code, const char *at, uint64_t bytes) {
  for (entry e; bytes >= sizeof e;) {
    memcpy(&e, at, sizeof e);
    if (e.header_bytes < sizeof e || e.header_bytes > bytes ||
        e.content_bytes > bytes - e.header_bytes)
      return;
    if (e.kind < KINDS && e.architecture < ARCHITECTURES) code->has[e.kind][e.architecture] = true;
    at += e.header_bytes + e.content_bytes;
    bytes -= e.header_bytes + e.content_bytes;
  }
}

/* A loaded file has no table of its sections, so its constant data is searched. Under a sanitizer,
 * that has gaps between its variables. */
__attribute__((no_sanitize("address"))) static void note_containers(gpu_code *code, uintptr_t at,
                                                                    uintptr_t end) {
  for (at += -at % sizeof(uint64_t); at + sizeof(container) <= end; at += sizeof(uint64_t)) {
    const container *c = (const container *)at; /* NOLINT(performance-no-int-to-ptr) */
    if (c->magic == container_magic && c->header_bytes == sizeof *c &&
        c->content_bytes <= end - at - sizeof *c) {
      note_entries(code, (const char *)(c + 1), c->content_bytes);
      at += c->content_bytes / sizeof(uint64_t) * sizeof(uint64_t);
    }
  }
}

static int search_if_library(struct dl_phdr_info *file, size_t size, void *found) {
  (void)size;
  gpu_code *code = found;
  const ElfW(Phdr) *first = file->dlpi_phdr, *end = first + file->dlpi_phnum;
  bool is_library = false;
  for (const ElfW(Phdr) *segment = first; segment < end; segment++) {
    uintptr_t offset = code->library - file->dlpi_addr - segment->p_vaddr;
    is_library |= segment->p_type == PT_LOAD && offset < segment->p_memsz;
  }
  for (const ElfW(Phdr) *segment = first; is_library && segment < end; segment++) {
    uintptr_t start = file->dlpi_addr + segment->p_vaddr;
    if (segment->p_type == PT_LOAD && (segment->p_flags & (PF_R | PF_W)) == PF_R)
      note_containers(code, start, start + segment->p_filesz);
  }
  return is_library;
}

static gpu_code code_of(const char *library) {
  gpu_code code = {.library = (uintptr_t)library};
  dl_iterate_phdr(search_if_library, &code);
  return code;
}

static ext_text text_of_code(const gpu_code *code) {
  ext_text text = {""};
  for (int kind = MACHINE_CODE; kind >= PTX; kind--) {
    for (int number = 0; number < ARCHITECTURES; number++) {
      if (code->has[kind][number])
        text_append(&text, "%s%s_%d", *text.chars ? ", " : "", kind == PTX ? "compute" : "sm",
                    number);
    }
  }
  return text;
}

ext_text gpu_code_text(const char *library) {
  gpu_code code = code_of(library);
  return text_of_code(&code);
}

static bool suits(const gpu_code *code, int kind, int architecture) {
  int oldest = kind == PTX ? 0 : architecture / 10 * 10;
  for (int number = oldest; number <= architecture && number < ARCHITECTURES; number++) {
    if (code->has[kind][number]) return true;
  }
  return false;
}

static ext_status check(const char *library, int architecture, bool driver_takes_ptx) {
  gpu_code code = code_of(library);
  ext_text held = text_of_code(&code);
  bool has_ptx = suits(&code, PTX, architecture);
  if (!*held.chars || suits(&code, MACHINE_CODE, architecture) || (has_ptx && driver_takes_ptx))
    return EXT_OK;
  return ext_fail(
      EXT_RUNTIME_ERROR,
      "the library %s holds GPU code for %s, but this GPU is sm_%d%s; build %s again on "
      "this machine, or anywhere with CUDAARCHS=%d",
      library, held.chars, architecture, has_ptx ? ", and its driver can't compile that PTX" : "",
      library, architecture);
}

ext_status gpu_code_check(const char *library, int architecture) {
  return check(library, architecture, true);
}

void gpu_explain_failure(const char *library, int index) {
  /* An op passes on only the text of CUDA's error. */
  const char *failure = ext_last_error();
  bool is_about_ptx = strstr(failure, "PTX") != NULL;
  if (!is_about_ptx && !strstr(failure, "no kernel image") && !strstr(failure, "device function"))
    return;
  ext_text name;
  int architecture;
  if (gpu_describe(index, &name, &architecture) == EXT_OK &&
      check(library, architecture, !is_about_ptx) == EXT_OK)
    check(EXT_LIBRARY, architecture, !is_about_ptx);
}
