/* Helpers for the tests of bound ops. */
#pragma once

#include <ext_tensor/bound.h>

#include "support.h"

static inline void release_bound(void *bound) { ext_bound_release(bound); }

/* As `keep` is for a tensor. */
static inline ext_bound *keep_bound(ext_bound *bound) {
  EXPECT(bound ? NULL : ext_last_error());
  return defer(release_bound, bound);
}

static inline ext_tensor *result_of(const ext_bound *bound, const ext_tensor *input) {
  ext_tensor *result = NULL;
  EXPECT_OK(ext_bound_call(bound, ARGS(ext_arg_tensor(NULL, input)), 1, &result));
  return keep(result);
}
