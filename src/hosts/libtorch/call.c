/* Runs an op for a C++ program's PyTorch: from the arguments of its schema (see schema.c), on
 * PyTorch's stream, into tensors that PyTorch allocates. */
#include <ext_tensor/detail/libtorch_bridge.h>
#include <string.h>

#include "base/error.h"
#include "dispatch/host.h"
#include "hosts/memory.h"

typedef struct torch_call {
  ext_host host; /* first, so that its callbacks can find the rest */
  ext_torch_caller *caller;
  const ext_op *op;
  ext_arg given[MAX_PARAMS]; /* by param, with no name if absent. An output's is its `__wanted` */
  ext_place place;
  host_block *blocks;
} torch_call;

static ext_status read_dtype(const torch_call *call, const char *name, int64_t scalar_type,
                             ext_dtype *dtype) {
  for (*dtype = EXT_BOOL; (int)*dtype < call->caller->dtype_count; ++*dtype) {
    if (call->caller->scalar_types[*dtype] == scalar_type) return EXT_OK;
  }
  return ext_fail(EXT_WRONG_TYPE, "%s has PyTorch's ScalarType %d, which ext_tensor lacks", name,
                  (int)scalar_type);
}

static ext_status read_dtypes(torch_call *call, ext_arg *arg) {
  int64_t *dtypes = host_take_memory(&call->blocks, (size_t)arg->count, sizeof *dtypes);
  if (!dtypes) return EXT_OUT_OF_MEMORY;
  for (int64_t k = 0; k < arg->count; k++) {
    ext_dtype dtype;
    int64_t given = arg->is_list ? ((const int64_t *)arg->as.list)[k] : arg->as.integer;
    EXT_TRY(read_dtype(call, arg->name, given, &dtype));
    dtypes[k] = dtype;
  }
  *arg = arg->is_list ? ext_arg_list(arg->name, EXT_ARG_INT, arg->count, dtypes)
                      : ext_arg_int(arg->name, dtypes[0]);
  return EXT_OK;
}

static ext_status read_tensors(torch_call *call, ext_arg *arg) {
  static max_align_t nothing; /* an empty tensor's data, without which it would be unallocated */
  const ext_torch_tensor *given = arg->as.list;
  ext_tensor *tensors = host_take_memory(&call->blocks, (size_t)arg->count, sizeof *tensors);
  const ext_tensor **list =
      host_take_memory(&call->blocks, (size_t)arg->count, sizeof(ext_tensor *));
  if (!tensors || !list) return EXT_OUT_OF_MEMORY;
  for (int64_t k = 0; k < arg->count; k++) {
    const ext_torch_tensor *each = &given[k];
    bool is_empty = false;
    for (int d = 0; d < each->ndim; d++) is_empty |= each->shape[d] == 0;
    ext_dtype dtype;
    EXT_TRY(read_dtype(call, arg->name, each->scalar_type, &dtype));
    EXT_TRY(ext_host_wrap(&tensors[k], each->place, dtype, each->ndim, each->shape, each->strides,
                          is_empty ? &nothing : each->data));
    if (place_is_gpu(each->place)) call->place = each->place;
    list[k] = &tensors[k];
  }
  *arg = arg->is_list ? ext_arg_list(arg->name, EXT_ARG_TENSOR, arg->count, (const void *)list)
                      : ext_arg_tensor(arg->name, tensors);
  return EXT_OK;
}

/* The param that an argument of the schema is for. A keyword has that name and then a suffix. */
static int param_of(const ext_op *op, const char *name) {
  size_t length = strlen(name), suffix = strlen("__number"); /* every suffix has this length */
  int index = op_find_param(op, name, length);
  return index == NONE && length > suffix ? op_find_param(op, name, length - suffix) : index;
}

static ext_status read_argument(torch_call *call, ext_arg arg) {
  int index = param_of(call->op, arg.name);
  if (index == NONE) return ext_fail(EXT_WRONG_TYPE, "no argument is named '%s'", arg.name);
  const param *p = &call->op->params[index];
  if (p->kind == PARAM_INPUT && call->given[index].name)
    return EXT_OK; /* it has a tensor, so ignore x__number */
  arg.name = p->name;
  if (arg.kind == EXT_ARG_TENSOR) EXT_TRY(read_tensors(call, &arg));
  if (p->kind == PARAM_DTYPE && arg.kind == EXT_ARG_INT) EXT_TRY(read_dtypes(call, &arg));
  call->given[index] = arg;
  return EXT_OK;
}

static bool is_wanted(const ext_arg *wanted, int64_t entry) {
  if (!wanted->name) return true;
  if (!wanted->is_list) return wanted->as.integer;
  return entry < wanted->count && ((const int64_t *)wanted->as.list)[entry];
}

static ext_tensor **destinations_of(ext_host *host, int output, int64_t count) {
  torch_call *call = (torch_call *)host;
  ext_tensor **destinations = host_take_memory(&call->blocks, (size_t)count, sizeof(ext_tensor *));
  for (int64_t k = 0; destinations && k < count; k++)
    destinations[k] =
        is_wanted(&call->given[call->op->arg_count + output], k) ? NULL : EXT_UNWANTED;
  return destinations;
}

static ext_status allocate(ext_host *host, const ext_tensor *layout, int output, int64_t entry,
                           void **data) {
  ext_torch_caller *caller = ((torch_call *)host)->caller;
  if ((int)layout->dtype >= caller->dtype_count) {
    return ext_fail(EXT_WRONG_TYPE, "a result is %s; build this program again to use that dtype",
                    ext_dtype_name(layout->dtype));
  }
  ext_torch_tensor made = {NULL,         layout->place, caller->scalar_types[layout->dtype],
                           layout->ndim, layout->shape, layout->strides};
  if (!caller->allocate(caller, &made, output, entry))
    return ext_fail(EXT_OUT_OF_MEMORY, "PyTorch could not allocate");
  *data = made.data;
  return EXT_OK;
}

static ext_status call_on_stream(torch_call *call, int count, const ext_arg *args) {
  if (!place_is_gpu(call->place)) return ext_host_call(&call->host, call->op, count, args);
  void *previous = place_stream(call->place);
  EXT_TRY(ext_set_stream(call->place, call->caller->stream));
  ext_status status = ext_host_call(&call->host, call->op, count, args);
  EXT_TRY(ext_set_stream(call->place, previous));
  return status;
}

static ext_status read_and_call(torch_call *call, int arg_count, const ext_arg *schema_args) {
  const ext_op *op = call->op;
  for (int i = 0; i < arg_count; i++) {
    if (read_argument(call, schema_args[i]) != EXT_OK) return error_prefix(op->name);
  }
  ext_arg args[MAX_PARAMS];
  int count = 0;
  for (int i = 0; i < op->arg_count; i++) {
    const param *p = &op->params[i];
    if (call->given[i].name) {
      args[count++] = call->given[i];
    } else if (p->is_list && !p->has_default) { /* AOTInductor passes an empty list as None */
      args[count++] = ext_arg_list(p->name, param_arg_kind(p), 0, NULL);
    }
  }
  return call_on_stream(call, count, args);
}

ext_status ext_torch_call_(ext_torch_caller *caller, const ext_op *op, int arg_count,
                           const ext_arg *args) {
  torch_call call = {
      .host = {.destinations = destinations_of, .allocate = allocate, .takes_saved = true},
      .caller = caller,
      .op = op};
  ext_status status = read_and_call(&call, arg_count, args);
  host_free_memory(call.blocks);
  return status;
}
