/* Gives a loaded library memory of its own, in place of the pages of its file.
 *
 * The dynamic linker maps a library from its file, so writing over that file, as `cp` does, changes
 * or removes the running code. Loading a copy of the file would not do: the library's dependencies
 * may be found from its folder, and debuggers read it by its path. */
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include "library/registry.h"

/* Not memcpy, in which a sanitizer would object to the gaps between the library's variables. */
__attribute__((no_sanitize("address", "thread"))) static void copy_pages(
    uint64_t *to, const volatile uint64_t *from, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof *to; i++) to[i] = from[i];
}

/* Where the system refuses, the pages stay as they were. */
static void replace_pages(char *start, size_t bytes, int protection) {
  char *own = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (own == MAP_FAILED) return;
  copy_pages((uint64_t *)own, (const uint64_t *)start, bytes);
  __builtin___clear_cache(own, own + bytes);
  /* NOLINTNEXTLINE(clang-analyzer-security.MmapWriteExec): only if the file asks for both */
  if (mprotect(own, bytes, protection) != 0 ||
      mremap(own, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, start) == MAP_FAILED)
    munmap(own, bytes);
}

static int protection_of(const ElfW(Phdr) * segment) {
  return PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) |
         (segment->p_flags & PF_X ? PROT_EXEC : 0);
}

static int replace_segments(struct dl_phdr_info *each, size_t size, void *object) {
  (void)size;
  if (each->dlpi_addr != ((const struct link_map *)object)->l_addr) return 0;
  uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
  for (const ElfW(Phdr) *s = each->dlpi_phdr; s < each->dlpi_phdr + each->dlpi_phnum; s++) {
    uintptr_t first = each->dlpi_addr + s->p_vaddr, start = first / page * page;
    char *address = (char *)start; /* NOLINT(performance-no-int-to-ptr) */
    if (s->p_type == PT_LOAD && s->p_flags & PF_R && s->p_filesz > 0)
      replace_pages(address, (first + s->p_filesz + page - 1) / page * page - start,
                    protection_of(s));
    /* The part of the data that the linker has made read-only. It is listed after the segments. */
    if (s->p_type == PT_GNU_RELRO)
      mprotect(address, (first + s->p_memsz) / page * page - start, PROT_READ);
  }
  return 1;
}

/* Loaded files are told apart by their inode numbers, which a deleted file keeps only while it is
 * mapped. */
static bool keep_inode(const char *path) {
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return false;
  bool is_mapped = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, descriptor, 0) != MAP_FAILED;
  close(descriptor);
  return is_mapped;
}

void detach_from_file(const void *object) {
  if (object && keep_inode(((const struct link_map *)object)->l_name))
    dl_iterate_phdr(replace_segments, (void *)object);
}
