/* Finds out which GPUs a loaded library has code for. That gives a useful message where CUDA only
 * says that there is "no kernel image".
 *
 * CUDA has no call for this, so it reads the "fat binaries" in which nvcc stores each source file's
 * kernels:
 *
 *   [header][entry: sm_80][machine code][entry: compute_90][PTX]...
 *
 * What it finds only goes into messages, and never decides what runs. */
#include <link.h>
#include <string.h>

#include "base/error.h"
#include "cuda/gpu.h"

typedef struct fat_binary_header {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t content_bytes;
} fat_binary_header;

/* Comes before the code for one architecture. */
typedef struct fat_binary_entry {
  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t content_bytes;
  uint32_t unread[3];
  uint32_t architecture; /* a compute capability, such as 90 */
} fat_binary_entry;

static const uint32_t fat_binary_magic = 0xBA55ED50;

/* Machine code runs on GPUs of its own major version. The driver compiles PTX for any later GPU. */
enum { PTX = 1, MACHINE_CODE = 2, KINDS, ARCHITECTURES = 256 };

/* What one library has. */
typedef struct gpu_code {
  uintptr_t library; /* an address within it */
  bool has[KINDS][ARCHITECTURES];
} gpu_code;

/* Notes the entries of one fat binary, and stops at any that does not look like one. */
static void note_entries(gpu_code *code, const char *at, uint64_t bytes) {
  for (fat_binary_entry entry; bytes >= sizeof entry;) {
    memcpy(&entry, at, sizeof entry);
    if (entry.header_bytes < sizeof entry || entry.header_bytes > bytes ||
        entry.content_bytes > bytes - entry.header_bytes)
      return;
    if (entry.kind < KINDS && entry.architecture < ARCHITECTURES)
      code->has[entry.kind][entry.architecture] = true;
    at += entry.header_bytes + entry.content_bytes;
    bytes -= entry.header_bytes + entry.content_bytes;
  }
}

/* Searches memory for fat binaries, by their magic number, since a loaded file has no table of its
 * sections. AddressSanitizer would object to reading the gaps that it puts between variables. */
__attribute__((no_sanitize("address"))) static void note_fat_binaries(gpu_code *code, uintptr_t at,
                                                                      uintptr_t end) {
  for (at += -at % sizeof(uint64_t); at + sizeof(fat_binary_header) <= end;
       at += sizeof(uint64_t)) {
    const fat_binary_header *header =
        (const fat_binary_header *)at; /* NOLINT(performance-no-int-to-ptr) */
    if (header->magic == fat_binary_magic && header->header_bytes == sizeof *header &&
        header->content_bytes <= end - at - sizeof *header) {
      note_entries(code, (const char *)(header + 1), header->content_bytes);
      at += header->content_bytes / sizeof(uint64_t) * sizeof(uint64_t);
    }
  }
}

/* dl_iterate_phdr calls this for each loaded file. If that is the library, this searches its
 * read-only segments, and returns nonzero to stop. */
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
      note_fat_binaries(code, start, start + segment->p_filesz);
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

/* Whether the library has code of this kind that a GPU of this architecture can run. */
static bool can_run(const gpu_code *code, int kind, int architecture) {
  int oldest = kind == PTX ? 0 : architecture / 10 * 10;
  for (int number = oldest; number <= architecture && number < ARCHITECTURES; number++) {
    if (code->has[kind][number]) return true;
  }
  return false;
}

/* Fails, with advice, if the library has GPU code but none that this GPU can run. */
static ext_status check_code(const char *library, int architecture, bool driver_takes_ptx) {
  gpu_code code = code_of(library);
  ext_text held = text_of_code(&code);
  bool has_ptx = can_run(&code, PTX, architecture);
  if (!*held.chars || can_run(&code, MACHINE_CODE, architecture) || (has_ptx && driver_takes_ptx))
    return EXT_OK;
  return ext_fail(
      EXT_RUNTIME_ERROR,
      "the library %s holds GPU code for %s, but this GPU is sm_%d%s; build %s again on "
      "this machine, or anywhere with CUDAARCHS=%d",
      library, held.chars, architecture, has_ptx ? ", and its driver can't compile that PTX" : "",
      library, architecture);
}

ext_status gpu_code_check(const char *library, int architecture) {
  return check_code(library, architecture, true);
}

void gpu_explain_failure(const char *library, int index) {
  /* An op passes on only the text of CUDA's error, so that is what tells its cause. */
  const char *failure = ext_last_error();
  bool is_about_ptx = strstr(failure, "PTX") != NULL;
  if (!is_about_ptx && !strstr(failure, "no kernel image") && !strstr(failure, "device function"))
    return;
  ext_text name;
  int architecture;
  if (gpu_describe(index, &name, &architecture) == EXT_OK &&
      check_code(library, architecture, !is_about_ptx) == EXT_OK)
    check_code(EXT_LIBRARY, architecture, !is_about_ptx);
}
