/* Loading op libraries from files, which are variants of tests/python/libraries/variant.c. */
#include <pthread.h>
#include <unistd.h>

#include "support.h"

static const ext_library *load(const char *path) {
  const ext_library *library = ext_library_load(path);
  ck_assert_msg(library != NULL, "%s", ext_last_error());
  return library;
}

static ext_tensor *answer_of(const ext_op *op) {
  ext_tensor *y = NULL;
  EXPECT_OK(ext_op_call(op, 0, NULL, 1, &y));
  return keep(y);
}

CPU_TEST(a_loaded_library_has_a_name_and_its_ops_are_found_both_ways) {
  const ext_library *library = load(library_path("one"));
  ck_assert_str_eq(ext_library_name(library), "variant");
  ck_assert_ptr_eq(ext_library_find(library, "answer"), ext_op_find("variant.answer"));
  EXPECT_VALUES(answer_of(ext_op_find("variant.answer")), 1);
  ck_assert_ptr_eq(load(library_path("one")), library);
  EXPECT_NULL(ext_library_find(library, "answe"), EXT_INVALID_ARGUMENT, "'variant.answe'");
}

CPU_TEST(loading_and_finding_refuse_null) {
  EXPECT_NULL(ext_library_load(NULL), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_NULL(ext_library_name(NULL), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_NULL(ext_library_find(NULL, "answer"), EXT_INVALID_ARGUMENT, "NULL");
  EXPECT_NULL(ext_library_find(load(library_path("one")), NULL), EXT_INVALID_ARGUMENT, "NULL");
}

CPU_TEST(a_file_that_is_missing_or_no_whole_library_is_named) {
  const char *path = temporary_path();
  EXPECT_NULL(ext_library_load(library_path("absent")), EXT_INVALID_ARGUMENT, "absent.so",
              "No such file");
  EXPECT_NULL(ext_library_load(path), EXT_INVALID_ARGUMENT, path, "not a built");
  EXPECT_NULL(ext_library_load(copy_library("one", path, 5000)), EXT_INVALID_ARGUMENT, path,
              "cut short");
}

static const struct {
  const char *file;
  ext_status status;
  const char *what;
} flaws[] = {
    {"NO_OPS", EXT_INVALID_ARGUMENT, "declares no op"},
    {"NEWER_ABI", EXT_RUNTIME_ERROR, "answer: it was built for ABI 1000"},
    {"NEWER_SYMBOL", EXT_RUNTIME_ERROR,
     ".so: undefined symbol: ext_from_the_future; it was built for a newer"},
    {"MISTAKE", EXT_RUNTIME_ERROR, "mistaken: .outputs, at column 15"},
    {"BAD_GRADIENT", EXT_RUNTIME_ERROR, "answer_grad: .inputs, at column 18"},
    {"SECOND_LIBRARY", EXT_RUNTIME_ERROR, "one EXT_LIBRARY"},
};

TEST_ON(ON_CPU, a_broken_library_is_refused_and_replaces_no_good_one, COUNT(flaws)) {
  const char *path = library_path(flaws[_i].file);
  load(library_path("one"));
  EXPECT_NULL(ext_library_load(path), flaws[_i].status, "can't load", flaws[_i].file,
              flaws[_i].what);
  EXPECT_VALUES(answer_of(ext_op_find("variant.answer")), 1);
}

CPU_TEST(no_op_of_a_refused_library_is_found) {
  EXPECT_NULL(ext_library_load(library_path("never_loaded")), EXT_RUNTIME_ERROR, "mistaken");
  EXPECT_NULL(ext_op_find("never_loaded.answer"), EXT_INVALID_ARGUMENT, "no library of that name");
}

CPU_TEST(a_path_that_is_built_anew_gives_new_code_and_old_handles_keep_theirs) {
  const char *path = temporary_path();
  const ext_op *old = ext_library_find(load(copy_library("one", path, WHOLE)), "answer");
  load(copy_library("two", path, WHOLE));
  EXPECT_VALUES(answer_of(ext_op_find("variant.answer")), 2);
  EXPECT_VALUES(answer_of(old), 1);
}

CPU_TEST(two_loaded_libraries_may_have_an_op_of_one_name) {
  load(library_path("two"));
  load(library_path("other"));
  EXPECT_VALUES(answer_of(ext_op_find("variant.answer")), 2);
  EXPECT_VALUES(answer_of(ext_op_find("other.answer")), 3);
}

enum { FILES = 16, LOADERS = 4 };

typedef struct loader {
  pthread_t thread;
  const char *const *paths;
  const ext_op *ops[FILES];
} loader;

static void *load_all(void *argument) {
  loader *self = argument;
  for (int i = 0; i < FILES; i++)
    self->ops[i] = ext_library_find(ext_library_load(self->paths[i]), "answer");
  return NULL;
}

CPU_TEST(threads_that_load_at_once_agree) {
  const char *paths[FILES];
  for (int i = 0; i < FILES; i++)
    paths[i] = copy_library(i % 2 ? "two" : "one", temporary_path(), WHOLE);
  loader loaders[LOADERS];
  for (loader *each = loaders; each < loaders + LOADERS; each++) {
    each->paths = paths;
    ck_assert_int_eq(pthread_create(&each->thread, NULL, load_all, each), 0);
  }
  for (int t = 0; t < LOADERS; t++) pthread_join(loaders[t].thread, NULL);
  for (int i = 0; i < FILES; i++) {
    for (int t = 1; t < LOADERS; t++) ck_assert_ptr_eq(loaders[t].ops[i], loaders[0].ops[i]);
    EXPECT_VALUES(answer_of(loaders[0].ops[i]), 1 + i % 2);
  }
}
