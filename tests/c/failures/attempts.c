/* Implements attempts.h. The call is first made undisturbed, for the right results. Then it is made
 * with its first allocation failing, then its second, and so on until it has no more; on a GPU,
 * likewise for its CUDA calls. */
#include "attempts.h"

static int loans, returns;

ext_memory lend(const void *data) {
  loans++;
  return (ext_memory){.data = (void *)data, .deleter = count_call, .owner = &returns};
}

ext_status give(ext_tensor **results, ext_tensor *made) {
  *results = made;
  return made ? EXT_OK : ext_last_status();
}

ext_status give_if(ext_status status, ext_tensor **results, ext_tensor *written) {
  if (status == EXT_OK) return give(results, written);
  ext_tensor_release(written);
  return status;
}

typedef struct trial {
  attempt *run;
  const void *context;
  ext_tensor *wanted[MAX_CASE_OUTPUTS]; /* all NULL until a call with no failure has run */
  bool is_warm;
  long steps;
} trial;

static struct {
  const char *function;
  long count;
} tally[64];

static void add_to_tally(const char *function) {
  int i = 0;
  while (tally[i].function && strcmp(tally[i].function, function) != 0) i++;
  tally[i].function = function;
  tally[i].count++;
}

__attribute__((destructor)) static void print_tally(void) {
  for (int i = 0; tally[i].function; i++)
    printf("%6ld failures of %s\n", tally[i].count, tally[i].function);
}

static long held_when_idle(void) {
  EXPECT_OK(ext_release_cached_memory());
  return ext_injector_held();
}

static void check_results(const trial *t, ext_status status, ext_tensor **results) {
  for (int i = 0; i < MAX_CASE_OUTPUTS; i++) {
    if (status != EXT_OK) ck_assert_ptr_null(results[i]);
    if (status == EXT_OK && t->is_warm) ck_assert(same_bits(results[i], t->wanted[i]));
    ext_tensor_release(results[i]);
  }
}

static void check_error(fault_kind kind, ext_status status, const char *function) {
  if (kind != ONE_CUDA_CALL) {
    EXPECT(compare_failure(status != EXT_OK, EXT_OUT_OF_MEMORY, STRINGS("out of memory", NULL)));
    ck_assert_int_eq(status, EXT_OUT_OF_MEMORY);
  } else if (status != EXT_OK) { /* the library can do without the answers to some queries */
    bool allocates = strcmp(function, "cudaHostAlloc") == 0;
    ck_assert_int_eq(status, allocates ? EXT_OUT_OF_MEMORY : EXT_RUNTIME_ERROR);
    EXPECT(compare_failure(true, status, STRINGS("CUDA failed", NULL)));
  }
}

/* False if the attempt has no such step. */
static bool fail_step(const trial *t, fault_kind kind, long step) {
  ext_tensor *results[MAX_CASE_OUTPUTS] = {NULL};
  long held = held_when_idle();
  ext_fail(EXT_OK, "nothing");
  ext_injector_arm(kind, step);
  ext_status status = t->run(t->context, results);
  const char *function = ext_injector_disarm();
  if (function) {
    add_to_tally(function);
    check_error(kind, status, function);
  } else {
    EXPECT_OK(status);
  }
  ck_assert_int_eq(ext_injector_current_gpu(), 0);
  check_results(t, status, results);

  long leaked = held_when_idle() - held;
  if (function && strstr("cudaGetDevice cudaSetDevice", function)) {
    /* Nothing can be freed on a GPU that can't be selected, which in truth is one that is lost. */
    ck_assert_int_le(returns, loans);
    returns = loans;
    return true;
  }
  ck_assert_int_eq(returns, loans);
  ck_assert_msg(leaked == 0 || !t->is_warm, "%ld leaked when %s failed, at step %ld", leaked,
                function ? function : "nothing", step);
  return function != NULL;
}

static void fail_steps(trial *t, fault_kind kind) {
  for (long step = 0; fail_step(t, kind, step); step++) t->steps++;
}

void fail_each_step(attempt *run, const void *context) {
  trial t = {.run = run, .context = context};
  bool has_cuda = here.kind == EXT_PLACE_GPU;
  loans = returns = 0;
  /* What a process sets up only once can fail only in the first calls, so those are failed too. */
  if (has_cuda) fail_steps(&t, ONE_CUDA_CALL);

  EXPECT_OK(run(context, t.wanted));
  for (int i = 0; i < MAX_CASE_OUTPUTS && t.wanted[i]; i++) {
    ext_tensor *made = t.wanted[i]; /* which may still hold lent memory */
    t.wanted[i] = keep(ext_tensor_copy_to(made, ext_cpu()));
    ext_tensor_release(made);
  }
  t.is_warm = true;
  t.steps = 0;
  fail_steps(&t, ONE_ALLOCATION);
  fail_steps(&t, EVERY_LATER_ALLOCATION);
  if (has_cuda) fail_steps(&t, ONE_CUDA_CALL);
  ck_assert_int_gt(t.steps, 0);
}
