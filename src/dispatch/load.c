/* Loads an op library from a file. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "dispatch/registry.h"

typedef struct loaded_file {
  struct loaded_file *older;
  struct stat stat;
  void *handle;
  char path[PATH_MAX];
} loaded_file;

static _Atomic(loaded_file *) newest_file;

/* dlopen maps a file that is cut short, and then dies of SIGBUS. The section headers come last. */
static ext_status inspect(loaded_file *file) {
  ElfW(Ehdr) header;
  int descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return ext_fail(EXT_INVALID_ARGUMENT, "%s", strerror(errno));
  bool is_elf = fstat(descriptor, &file->stat) == 0 &&
                read(descriptor, &header, sizeof header) == sizeof header &&
                memcmp(header.e_ident, ELFMAG, SELFMAG) == 0;
  close(descriptor);
  if (!is_elf) return ext_fail(EXT_INVALID_ARGUMENT, "it is not a built library");
  if (header.e_shoff + (uint64_t)header.e_shnum * header.e_shentsize > (uint64_t)file->stat.st_size)
    return ext_fail(EXT_INVALID_ARGUMENT, "the file is cut short");
  return EXT_OK;
}

/* dlopen knows a file by its name first, so each version of a path gets one more leading slash. */
static ext_status open_version(loaded_file *file, size_t version) {
  char name[PATH_MAX];
  if (version + strlen(file->path) >= sizeof name)
    return ext_fail(EXT_INVALID_ARGUMENT, "too many versions were loaded; give it another path");
  memset(name, '/', version);
  memcpy(name + version, file->path, strlen(file->path) + 1);

  bool was_on_hold = registry_on_hold;
  registry_on_hold = true;
  file->handle = dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  registry_on_hold = was_on_hold;
  if (file->handle) return EXT_OK;
  const char *reason = dlerror(), *past_name = strstr(reason, name);
  if (past_name == reason && reason[strlen(name)] == ':') reason += strlen(name) + 2;
  return ext_fail(EXT_RUNTIME_ERROR, "%s%s", reason,
                  strstr(reason, "undefined symbol: ext_")
                      ? "; it was built for a newer ext_tensor than " EXT_VERSION ", so upgrade"
                      : "");
}

/* Sets the handle, and says whether the file is new to this process. */
static ext_status open_file(loaded_file *file, bool *is_new) {
  EXT_TRY(inspect(file));
  size_t version = 1;
  for (const loaded_file *old = newest_file; old; old = old->older) {
    version += strcmp(old->path, file->path) == 0;
    if (old->stat.st_dev != file->stat.st_dev || old->stat.st_ino != file->stat.st_ino) continue;
    if (memcmp(&old->stat.st_mtim, &file->stat.st_mtim, sizeof old->stat.st_mtim) != 0) {
      return ext_fail(
          EXT_RUNTIME_ERROR,
          "it was changed in place while loaded; remove the file before writing it anew");
    }
    file->handle = old->handle;
    return EXT_OK;
  }
  EXT_TRY(open_version(file, version));
  *is_new = true;
  return EXT_OK;
}

static ext_library *library_in(void *handle) {
  struct link_map *object;
  if (dlinfo(handle, RTLD_DI_LINKMAP, (void *)&object) != 0)
    return FAIL_NULL(EXT_RUNTIME_ERROR, "%s", dlerror());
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
  if (!found)
    return FAIL_NULL(EXT_INVALID_ARGUMENT, "it declares no op with EXT_OP or EXT_POINTWISE");
  return registry_promote(found) == EXT_OK ? found : NULL;
}

const ext_library *ext_library_load(const char *path) {
  if (!path) return FAIL_NULL(EXT_INVALID_ARGUMENT, "%s: path is NULL", __func__);
  loaded_file *file = calloc(1, sizeof *file);
  bool is_new = false;
  ext_status status = !file ? error_no_memory(sizeof *file)
                      : realpath(path, file->path)
                          ? open_file(file, &is_new)
                          : ext_fail(EXT_INVALID_ARGUMENT, "%s", strerror(errno));
  const ext_library *library = file && status == EXT_OK ? library_in(file->handle) : NULL;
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
