/* Registers ops as their libraries load, and finds them by name. */
#include "library/registry.h"

#include <dlfcn.h>
#include <ext_tensor/numeric.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

_Thread_local bool registry_on_hold;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER; /* readers need no lock */
static _Atomic(ext_library *) newest_library;
static atomic_long ranks;

/* Files that failed to register an op, as memory ran out. Noting that must not allocate. */
enum { MAX_INCOMPLETE = 64 };
static const void *incomplete[MAX_INCOMPLETE];
static int incomplete_count;

static void lock(void) { pthread_mutex_lock(&adding); }
static void unlock(void) { pthread_mutex_unlock(&adding); }

/* Without this, a child that is forked while another thread holds the lock could never take it. */
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, unlock); }

/* Once the list is full, failures go unrecorded, so every file is suspect. */
static bool is_incomplete(const void *object) {
  bool found = incomplete_count == MAX_INCOMPLETE;
  for (int i = 0; i < incomplete_count; i++) found |= incomplete[i] == object;
  return found;
}

static const ext_op *lose_op(const void *object, size_t bytes) {
  lock();
  if (!is_incomplete(object)) incomplete[incomplete_count++] = object;
  unlock();
  error_no_memory(bytes);
  return NULL;
}

ext_status registry_check_complete(const void *object) {
  lock();
  bool is_whole = !is_incomplete(object);
  unlock();
  if (is_whole) return EXT_OK;
  return ext_fail(EXT_OUT_OF_MEMORY,
                  "out of memory while it registered its ops, which a file does once; load a copy");
}

ext_library *registry_newest_library(void) { return newest_library; }
const ext_op *ext_host_newest_op(const ext_library *library) { return library->newest_op; }

static const void *object_holding(const void *address) {
  Dl_info info;
  void *object = NULL;
  return dladdr1(address, &info, &object, RTLD_DL_LINKMAP) ? object : NULL;
}

static bool has_library_in(const void *object) {
  const ext_library *library = newest_library;
  while (library && library->object != object) library = library->older;
  return library != NULL;
}

static ext_library *add_library(const char *name, const void *object, bool may_replace) {
  ext_library *library = malloc(sizeof *library);
  if (!library) return NULL;
  *library =
      (ext_library){name, object, NULL, may_replace ? ++ranks : RANK_ON_HOLD, newest_library};
  newest_library = library;
  return library;
}

static bool add_op(ext_op *op, const char *name, const void *object, bool may_replace) {
  lock();
  ext_library *library = newest_library;
  while (library && (library->object != object || strcmp(library->name, name) != 0))
    library = library->older;
  if (!library) library = add_library(name, object, may_replace);
  if (library) {
    op->older = library->newest_op;
    library->newest_op = op;
  }
  unlock();
  return library != NULL;
}

/* Whether the declaration sets a field or a flag that is newer than this runtime. */
static bool is_newer(const ext_op_def *known, const ext_op_def *def, size_t def_size) {
  for (size_t i = sizeof *def; i < def_size; i++) {
    if (((const char *)def)[i]) return true;
  }
  const uint64_t flags = EXT_OP_POINTWISE | EXT_OP_NONDETERMINISTIC | EXT_OP_ROWWISE |
                         EXT_OP_POSITIONAL | EXT_OP_COLUMNWISE;
  return known->flags & ~flags;
}

static ext_status read_declaration(ext_op *op, int abi_version, const ext_op_def *def,
                                   size_t def_size) {
  if (abi_version > EXT_ABI_VERSION) {
    return ext_fail(EXT_RUNTIME_ERROR,
                    "it was built for ABI %d, but this ext_tensor has ABI %d; upgrade ext_tensor",
                    abi_version, EXT_ABI_VERSION);
  }
  if (is_newer(&op->def, def, def_size)) {
    return ext_fail(EXT_RUNTIME_ERROR,
                    "it sets a field, or a bit of .flags, that ext_tensor " EXT_VERSION
                    " does not know; upgrade ext_tensor");
  }
  return declaration_parse(op);
}

const ext_op *ext_op_register(int abi_version, const char *library, const char *name,
                              const ext_op_def *def, size_t def_size,
                              const char *(*take_cuda_error)(void)) {
  if (!library || !name || !def)
    return FAIL_NULL(EXT_INVALID_ARGUMENT, "%s: an argument is NULL", __func__);
  ext_op_def known = {0}; /* fields that an older library lacks stay zero */
  if (abi_version <= EXT_ABI_VERSION)
    memcpy(&known, def, (size_t)ext_min((int64_t)def_size, sizeof known));

  const void *object = object_holding(library);
  size_t size = sizeof(ext_op) + declaration_names_size(&known);
  /* This is the file's first constructor, so none of its code can be running elsewhere yet. */
  if (registry_on_hold && !has_library_in(object)) detach_from_file(object);
  ext_op *op = calloc(1, size);
  if (!op) return lose_op(object, size);
  op->library = library;
  op->name = name;
  op->def = known;
  op->take_cuda_error = take_cuda_error;
  bool impostor = strcmp(library, EXT_LIBRARY) == 0 && object != object_holding(&ranks);
  ext_status status =
      impostor ? ext_fail(EXT_RUNTIME_ERROR, "the library name '%s' is the built-in ops'", library)
               : read_declaration(op, abi_version, def, def_size);
  char *mistake = status == EXT_OK ? NULL : strdup(ext_last_error());
  op->mistake = mistake;
  if ((mistake || status == EXT_OK) && add_op(op, library, object, !registry_on_hold && !impostor))
    return op;
  free(mistake);
  free(op);
  return lose_op(object, size);
}

void ext_op_lend_unwinder_(const ext_op *op, ext_status (*catcher)(ext_guarded_ *, void *),
                           void (*thrower)(void)) {
  if (op) ((ext_op *)op)->unwinder = (unwinder){catcher, thrower};
}

static bool is_named(const char *name, const char *wanted, size_t length) {
  return strncmp(name, wanted, length) == 0 && name[length] == '\0';
}

static const ext_op *find_op(const ext_library *library, const char *name, size_t length) {
  const ext_op *op = library ? library->newest_op : NULL;
  while (op && !is_named(op->name, name, length)) op = op->older;
  return op;
}

static const ext_op *differentiated_by(const ext_library *library, const ext_op *op) {
  size_t stem = gradient_stem(op->name);
  return stem ? find_op(library, op->name, stem) : NULL;
}

/* A gradient can be checked only now, when the op that it belongs to is registered too. */
static ext_status check_op(const ext_library *library, const ext_op *op) {
  EXT_TRY(op_check_usable(op));
  const ext_op *forward = differentiated_by(library, op);
  if (!forward) return EXT_OK;
  EXT_TRY(op_check_usable(forward));
  if (differentiated_by(library, forward)) {
    return ext_fail(EXT_RUNTIME_ERROR, "%s: %s is a gradient, and there are no second derivatives",
                    op->name, forward->name);
  }
  return declaration_check_gradient(op, forward) == EXT_OK ? EXT_OK : error_prefix(op->name);
}

ext_status registry_promote(ext_library *library) {
  for (const ext_op *op = library->newest_op; op; op = op->older) EXT_TRY(check_op(library, op));
  library->rank = ++ranks;
  return EXT_OK;
}

void registry_refuse(const void *object) {
  for (ext_library *each = newest_library; each; each = each->older) {
    if (each->object == object && each->rank == RANK_ON_HOLD) each->rank = RANK_REFUSED;
  }
}

static const ext_library *find_library(const char *name, size_t length) {
  const ext_library *latest = NULL;
  for (const ext_library *each = newest_library; each; each = each->older) {
    if (is_named(each->name, name, length) && each->rank > (latest ? latest->rank : RANK_REFUSED))
      latest = each;
  }
  return latest;
}

const ext_library *ext_host_library(const char *name) { return find_library(name, strlen(name)); }

const ext_library *ext_host_next_library(const ext_library *library) {
  library = library ? library->older : newest_library;
  while (library && library != ext_host_library(library->name)) library = library->older;
  return library;
}

const char *ext_library_name(const ext_library *library) {
  if (!library) error_null(__func__, "the library");
  return library ? library->name : NULL;
}

const ext_op *ext_library_find(const ext_library *library, const char *name) {
  if (!library || !name)
    return FAIL_NULL(EXT_INVALID_ARGUMENT, "%s: an argument is NULL", __func__);
  const ext_op *op = find_op(library, name, strlen(name));
  if (!op)
    return FAIL_NULL(EXT_INVALID_ARGUMENT, "no op is named '%s.%.200s'", library->name, name);
  return check_op(library, op) == EXT_OK ? op : NULL;
}

const ext_op *ext_op_find(const char *name) {
  if (!name) return FAIL_NULL(EXT_INVALID_ARGUMENT, "%s: name is NULL", __func__);
  const char *dot = strrchr(name, '.'), *own = dot ? dot + 1 : name;
  const ext_library *library =
      dot ? find_library(name, (size_t)(dot - name)) : ext_host_library(EXT_LIBRARY);
  if (find_op(library, own, strlen(own))) return ext_library_find(library, own);
  return FAIL_NULL(EXT_INVALID_ARGUMENT, "no op is named '%.200s'%s", name,
                   !dot      ? "; name one that is not built in as 'library.op'"
                   : library ? ""
                             : ", as no library of that name is loaded");
}
