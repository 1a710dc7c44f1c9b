/* Each step of loading a library and registering an op fails in turn. A library is never unloaded,
 * so these count no leaks, and each step takes a new file. */
#include "attempts.h"

TEST_ON(ON_CPU, a_library_is_loaded_whole_or_not_at_all, 2) {
  const ext_library *earlier = ext_library_load(library_path("pair"));
  ck_assert_ptr_nonnull(earlier);
  for (long step = 0;; step++) {
    const char *path = copy_library("pair", temporary_path(), WHOLE);
    ext_injector_arm(_i ? EVERY_LATER_ALLOCATION : ONE_ALLOCATION, step);
    const ext_library *library = ext_library_load(path);
    if (!ext_injector_disarm()) {
      ck_assert(step > 2 && ext_library_find(library, "answer") &&
                ext_library_find(library, "path"));
      return;
    }
    EXPECT(compare_failure(!library, EXT_OUT_OF_MEMORY, STRINGS(path, "out of memory", NULL)));
    ck_assert_ptr_eq(ext_op_find("pair.answer"), ext_library_find(earlier, "answer"));
    if (step > 0) EXPECT_NULL(ext_library_load(path), EXT_OUT_OF_MEMORY, "load a copy");
  }
}

CPU_TEST(an_op_whose_mistake_can_not_be_kept_is_not_registered) {
  const char *path = copy_library("never_loaded", temporary_path(), WHOLE);
  for (long step = 0;; step++, path = copy_library("never_loaded", temporary_path(), WHOLE)) {
    ext_injector_arm(ONE_ALLOCATION, step);
    const ext_library *library = ext_library_load(path);
    bool has_failed = ext_injector_disarm();
    EXPECT(compare_failure(!library, has_failed ? EXT_OUT_OF_MEMORY : EXT_RUNTIME_ERROR,
                           STRINGS(has_failed ? "out of memory" : "mistaken", NULL)));
    if (!has_failed) return;
  }
}
