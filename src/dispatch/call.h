/* One call of an op, on its way from the caller's arguments to the kernel.
 *
 * A call lives on the caller's stack, and goes through these steps. call.c runs them in order.
 *
 *   1. arguments.c   matches the arguments to the declared params
 *   2. dtypes.c      decides the place, and each type variable's dtype
 *   3. dims.c        checks the inputs' shapes, and solves for the named dims
 *   4. shape.c       works out each output's shape and layout
 *   5. outputs.c     finds memory for the outputs; overlap.c checks that none is shared
 *   6. call.c        copies tensors that the kernel can't take as they are, and runs it
 *
 * Small calls must be cheap. So step 1 notes what the later ones would look for, and a step with
 * nothing to do is skipped; and temporary data comes from an arena inside the call. */
#pragma once

#include <stdalign.h>

#include "base/error.h"
#include "dispatch/host.h"

/* The values of a param: `count` of them, which for all but a list is the one in `single`. An
 * absent input has a count of 0. An absent or unwanted output is a NULL tensor. */
typedef struct argument {
  int64_t count;
  param_value *values;
  param_value single;
} argument;

/* A param, and an entry of it if it is a list. It records where a named dim, a type variable or
 * `...` first got its value, so that a message can say "H is 3 in x". */
typedef struct origin {
  const param *param; /* NULL while a named dim or `...` has no value */
  int64_t index;
} origin;

/* An allocation that is freed when the call ends. */
typedef struct call_block {
  struct call_block *next;
  storage *on_gpu; /* scratch from our pool, to free with the block; or NULL */
} call_block;

typedef struct call_result call_result; /* outputs.c */

enum { CALL_ARENA_BYTES = 4096 }; /* enough that a call of a few tensors allocates nothing */

/* What is noted of each tensor as it joins a call, so that a step with nothing to do is skipped. */
typedef struct call_survey {
  uint64_t elements;
  bool has_inputs;
  bool mixed_places; /* the inputs are not all on one place */
  bool any_scalar;   /* a rank-0 input on the CPU, or a number */
  bool any_unfit;    /* a tensor that the kernel can't take as it is */
  bool any_storage;  /* a tensor has storage of ours, whose streams need ordering */
} call_survey;

struct ext_call {
  const ext_op *op;
  ext_host *host;
  const unsigned *thread;   /* identifies the calling thread: its &error_count */
  bool paused;              /* the host's `pause` is in force */
  ext_inference *inference; /* if set, the call ends at the shapes, and no tensor has memory */
  bool alike;               /* it takes the fast path of alike.c */
  bool partial;             /* only checks the arguments so far, as binding weights does */
  bool blames_another;      /* it fails with an earlier call's error, which names that op */
  bool opened_sink;         /* its kernel may report a bad value */
  param_set lacking;        /* the required inputs that a partial call left out */
  ext_place place;
  call_survey survey;
  argument arguments[MAX_PARAMS];

  struct {
    origin from;
    int64_t value;
  } named_dims[MAX_NAMED_DIMS];
  struct {
    origin from;
    ext_dtype dtype; /* EXT_NO_DTYPE until it has one */
  } types[MAX_TYPE_VARIABLES];
  struct {
    origin from;
    int ndim;
    const int64_t *shape;
  } shared_dims;
  bool shaped;                 /* the shape rule has run */
  const ext_tensor *broadcast; /* has the shape of a pointwise loop */
  call_result *results;

  ext_status failure; /* set by an accessor, in case the kernel does not return it */
  ext_text failure_text;

  call_block *blocks;
  char *spare; /* the unused part of the arena, or of the latest block once that is full */
  size_t spare_bytes;
  alignas(16) char arena[CALL_ARENA_BYTES];
};

static inline bool tensor_is_fit_for(const ext_tensor *tensor, const param *p) {
  return tensor_is_aligned(tensor) && (tensor->contiguous || p->strided);
}

static inline void call_note_tensor(ext_call *call, const param *p, const ext_tensor *tensor) {
  call->survey.elements += (uint64_t)tensor->size;
  if (!tensor_is_fit_for(tensor, p)) call->survey.any_unfit = true;
  if (tensor->storage) call->survey.any_storage = true;
}

static inline bool call_lacks(const ext_call *call, int index) {
  return call->lacking >> index & 1;
}

/* These go around the steps. call_end frees the call's memory, and puts the op's name before a
 * failure. */
void call_start(ext_call *call, const ext_op *op, ext_host *host);
ext_status call_end(ext_call *call, ext_status status);

/* The steps, in order. */
ext_status call_bind(ext_call *call, int arg_count, const ext_arg *args); /* arguments.c */
ext_status call_check_places_and_dtypes(ext_call *call);                  /* dtypes.c */
ext_status call_check_dims(ext_call *call);                               /* dims.c */
ext_status call_shape_outputs(ext_call *call);                            /* shape.c */

/* alike.c. If call_bind_alike gives true, it has bound the inputs and done step 2. Then
 * call_settle_alike_output replaces steps 4 and 5. */
bool call_bind_alike(ext_call *call, int arg_count, const ext_arg *args);
ext_status call_settle_alike_output(ext_call *call);

/* Describes a pointwise call's results after its shape rule. `given` has the inputs as they were
 * before it, or is NULL if they were all contiguous. */
ext_status call_shape_pointwise(ext_call *call, const ext_tensor *const *given);

/* Finds memory for one output. `*destination` is the caller's `out`, NULL or EXT_UNWANTED. */
ext_status call_find_memory(ext_call *call, origin is, param_value *value,
                            ext_tensor **destination);

/* The kernel runs after call_find_outputs. call_finish_outputs then copies temporaries and `=`
 * gradients to where they belong, and call_hand_over_outputs gives new tensors to the caller. */
ext_status call_find_outputs(ext_call *call); /* outputs.c */
ext_status call_finish_outputs(ext_call *call);
void call_hand_over_outputs(ext_call *call, bool succeeded);

ext_status call_drop_unread(ext_call *call);    /* conditional_reads.c */
ext_status call_check_overlaps(ext_call *call); /* overlap.c */

/* broadcast.c. The check is part of step 3. The expansion comes just before the kernel, so that
 * every other step sees such an input in the shape in which it was given. */
ext_status call_check_broadcast_inputs(ext_call *call);
ext_status call_expand_broadcast_inputs(ext_call *call);

/* Puts an unallocated tensor of the same shape in an input's place. */
ext_status call_keep_shape_alone(ext_call *call, param_value *input);

/* "out", or "out for parts[3]". */
COLD ext_text call_out_label(const ext_call *call, origin output);

/* Checks a tensor against its declared dims, and gives values to any that are still unknown. */
ext_status call_check_shape(ext_call *call, origin here, const ext_tensor *tensor);

/* The shape that a declaration without `*` gives to an output or a `broadcast` input. `?` is 0. */
ext_status call_declared_shape(ext_call *call, const param *p, int *ndim, int64_t *shape);

/* The dtype of the param's type variable, or EXT_NO_DTYPE. */
static inline ext_dtype call_bound_dtype(const ext_call *call, const param *p) {
  return p->type_variable == NONE ? EXT_NO_DTYPE : call->types[p->type_variable].dtype;
}

/* ---- memory.c: all of it lasts until call_free_memory ---- */

bool call_grow_arena(ext_call *call, size_t bytes);

static inline void *call_allocate(ext_call *call, size_t bytes) {
  bytes = (bytes + 15) / 16 * 16;
  if (bytes > call->spare_bytes && !call_grow_arena(call, bytes)) return NULL;
  call->spare_bytes -= bytes;
  call->spare += bytes;
  return call->spare - bytes;
}

ext_tensor *call_copy_fields(ext_call *call, const ext_tensor *tensor);

/* Fails on any thread but the one that made the call, as a host can allocate on no other. */
ext_status call_check_thread(const ext_call *call);

/* The host's `allocate`, which a kernel may reach while the host is paused. */
ext_status call_ask_host(ext_call *call, const ext_tensor *layout, int output, int64_t entry,
                         void **data);

/* A contiguous tensor in scratch memory, with `like`'s shape and dtype, and its values if asked. */
ext_tensor *call_temporary(ext_call *call, const ext_tensor *like, bool copy_values);
void call_free_memory(ext_call *call);

/* ---- pointwise.c, for pointwise_grad.c ---- */

/* Fails unless a kernel may use the shared loop that it has called. */
ext_status call_check_pointwise(const ext_call *call, ext_place_kind wanted, bool has_function,
                                bool of_gradients);
void call_add_input_to_loop(const ext_call *call, int index, loop_plan *plan);

/* ---- access.c ---- */

/* Runs a kernel or a shape rule, and fails if it did or if it misused an accessor. */
ext_status call_enter_op(ext_call *call, ext_kernel *function);

/* Makes the call fail with this thread's latest error, whatever its kernel returns. */
COLD void call_note_failure(ext_call *call);

/* The same for a mistake in the op itself. It also jumps out of the op's code if it can (see
 * base/guard.h), since that code would go on with a NULL that it does not expect. */
COLD ext_status call_abandon(ext_call *call);

/* The index of a param of one of `kinds`, a bit each; or NONE, and the call fails. */
int call_find(ext_call *call, const char *name, unsigned kinds, bool is_list, const char *function);

/* What ext_dim gives, but not pinned, so it may be symbolic. */
int64_t call_named_size(ext_call *call, const char *name, const char *function);

/* "x", or "xs[3]". */
COLD ext_text label_of(const param *p, int64_t index);
