/* ext_library_load: loads an op library from a file with dlopen. Most of this file turns dlopen's
 * crashes and silent mistakes into errors. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fenv.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "library/registry.h"

typedef struct loaded_file {
  struct loaded_file *older;
  struct stat stat;
  void *handle;
} loaded_file;

static _Atomic(loaded_file *) newest_file;

/* dlopen would map a file that is cut short, and then die of SIGBUS. */
static ext_status check_whole(int descriptor, uint64_t size) {
  ElfW(Ehdr) header;
  if (read(descriptor, &header, sizeof header) != sizeof header ||
      memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64)
    return ext_fail(EXT_INVALID_ARGUMENT, "it is not a built, 64-bit library");
  bool whole = header.e_shoff + (uint64_t)header.e_shnum * header.e_shentsize <= size;
  /* Sections are mostly listed last, but patchelf adds segments after them. */
  for (size_t i = 0; whole && i < header.e_phnum; i++) {
    ElfW(Phdr) segment;
    off_t at = (off_t)(header.e_phoff + i * sizeof segment);
    whole = pread(descriptor, &segment, sizeof segment, at) == sizeof segment &&
            segment.p_offset + segment.p_filesz <= size;
  }
  return whole ? EXT_OK : ext_fail(EXT_INVALID_ARGUMENT, "the file is cut short");
}

static ext_status inspect(const char *path, struct stat *facts) {
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  ext_status status = descriptor >= 0 && fstat(descriptor, facts) == 0
                          ? check_whole(descriptor, (uint64_t)facts->st_size)
                          : ext_fail(EXT_INVALID_ARGUMENT, "%s", strerror(errno));
  if (descriptor >= 0) close(descriptor);
  return status;
}

/* Given a path that it has seen, dlopen returns the old code, even if the file has been rebuilt. So
 * each load spells the path differently. A serial number is written in front in binary, with "/."
 * for 1 and "/" for 0, which leaves the meaning alone: the fifth load opens "/.//./tmp/ops.so". */
static ext_status open_afresh(const char *path, loaded_file *file) {
  static atomic_uint serial;
  char name[2 * 32 + PATH_MAX], *end = name;
  for (unsigned bits = ++serial; bits; bits /= 2) end = stpcpy(end, bits % 2 ? "/." : "/");
  stpcpy(end, path);

  /* A library that was linked with -ffast-math makes the thread that loads it flush subnormals. */
  fenv_t environment;
  fegetenv(&environment);
  bool was_on_hold = registry_on_hold;
  registry_on_hold = true;
  file->handle = dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  registry_on_hold = was_on_hold;
  fesetenv(&environment);
  if (file->handle) return EXT_OK;
  const char *reason = dlerror(), *past_name = strstr(reason, name);
  if (past_name == reason && reason[strlen(name)] == ':') reason += strlen(name) + 2;
  return ext_fail(EXT_RUNTIME_ERROR, "%s%s", reason,
                  strstr(reason, "undefined symbol: ext_")
                      ? "; it was built for a newer ext_tensor than " EXT_VERSION ", so upgrade"
                      : "");
}

/* Sets the handle, and says whether the file is new to this process. */
static ext_status open_file(const char *path, loaded_file *file, bool *is_new) {
  char real[PATH_MAX];
  if (!realpath(path, real)) return ext_fail(EXT_INVALID_ARGUMENT, "%s", strerror(errno));
  EXT_TRY(inspect(real, &file->stat));
  for (const loaded_file *old = newest_file; old; old = old->older) {
    if (old->stat.st_dev != file->stat.st_dev || old->stat.st_ino != file->stat.st_ino) continue;
    if (memcmp(&old->stat.st_mtim, &file->stat.st_mtim, sizeof old->stat.st_mtim) != 0) {
      return ext_fail(
          EXT_RUNTIME_ERROR,
          "it was changed in place while loaded; remove the file before writing it anew");
    }
    file->handle = old->handle;
    return EXT_OK;
  }
  EXT_TRY(open_afresh(real, file));
  *is_new = true;
  return EXT_OK;
}

static ext_library *only_library_in(const void *object) {
  ext_library *found = NULL;
  for (ext_library *each = registry_newest_library(); each; each = each->older) {
    if (each->object != object) continue;
    if (found) {
      return FAIL_NULL(
          EXT_RUNTIME_ERROR,
          "it holds the libraries '%s' and '%s'; build every file with one EXT_LIBRARY", each->name,
          found->name);
    }
    found = each;
  }
  return found ? found
               : FAIL_NULL(EXT_INVALID_ARGUMENT, "it declares no op with EXT_OP or EXT_POINTWISE");
}

static ext_library *library_in(void *handle) {
  struct link_map *object;
  if (dlinfo(handle, RTLD_DI_LINKMAP, (void *)&object) != 0)
    return FAIL_NULL(EXT_RUNTIME_ERROR, "%s", dlerror());
  ext_library *library = registry_check_complete(object) == EXT_OK ? only_library_in(object) : NULL;
  if (library && registry_promote(library) == EXT_OK) return library;
  registry_refuse(object);
  return NULL;
}

const ext_library *ext_library_load(const char *path) {
  if (!path) return FAIL_NULL(EXT_INVALID_ARGUMENT, "%s: path is NULL", __func__);
#ifdef EXT_STATIC /* the file would register its ops with a second copy of the runtime */
  return FAIL_NULL(EXT_RUNTIME_ERROR,
                   "can't load %.300s, as ext_tensor is linked statically; link that op library "
                   "into the program too, and use ext_op_find",
                   path);
#endif
  loaded_file *file = calloc(1, sizeof *file);
  bool is_new = false;
  ext_status status = file ? open_file(path, file, &is_new) : error_no_memory(sizeof *file);
  const ext_library *library =
      status == EXT_OK && file && file->handle ? library_in(file->handle) : NULL;
  if (is_new) {
    file->older = newest_file;
    while (!atomic_compare_exchange_weak(&newest_file, &file->older, file)) {
    }
  } else {
    free(file);
  }
  if (!library) ext_fail(ext_last_status(), "can't load %.300s: %s", path, ext_last_error());
  return library;
}
