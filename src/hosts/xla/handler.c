/* Runs an op for XLA: on its device and its stream, with scratch from its allocator. */
#include <fenv.h>
#include <stdlib.h>

#include "xla.h"

/* XLA refuses a handler that is newer than itself, so this is the oldest version that will do. */
enum { API_MAJOR = 0, API_MINOR = 1 };

/* What ext_scratch promises, and the most that XLA grants. */
enum { SCRATCH_ALIGNMENT = 64, XLA_ALIGNMENT = 16 };

/* Each function of the API takes a struct of its own name, which starts with its size. */
#define ARGS(function, ...) \
  ((function##_Args){.struct_size = function##_Args_STRUCT_SIZE, __VA_ARGS__})

/* Frees XLA's error unread: the function that reads one differs between releases of jaxlib. */
static bool failed(const XLA_FFI_Api *api, XLA_FFI_Error *error) {
  if (error) api->XLA_FFI_Error_Destroy(&ARGS(XLA_FFI_Error_Destroy, .error = error));
  return error != NULL;
}

static XLA_FFI_Error_Code code_of(ext_status status) {
  switch (status) {
    case EXT_OUT_OF_RANGE: return XLA_FFI_Error_Code_OUT_OF_RANGE;
    case EXT_OUT_OF_MEMORY: return XLA_FFI_Error_Code_RESOURCE_EXHAUSTED;
    case EXT_RUNTIME_ERROR: return XLA_FFI_Error_Code_INTERNAL;
    default: return XLA_FFI_Error_Code_INVALID_ARGUMENT;
  }
}

void *xla_memory(xla_call *call, size_t bytes) {
  xla_block *block = malloc(sizeof *block + bytes);
  if (!block) return ext_fail(EXT_OUT_OF_MEMORY, "there is no memory for the arguments"), NULL;
  *block = (xla_block){.next = call->blocks};
  call->blocks = block;
  return block->memory;
}

/* Every output has its buffer already, so only scratch on a GPU is asked for. */
static ext_status allocate_scratch(ext_host *host, const ext_tensor *layout, int output,
                                   int64_t entry, void **data) {
  (void)output, (void)entry;
  xla_call *call = (xla_call *)host;
  const XLA_FFI_Api *api = call->frame->api;
  if (!xla_memory(call, 0)) return EXT_OUT_OF_MEMORY;
  XLA_FFI_DeviceMemory_Allocate_Args asked =
      ARGS(XLA_FFI_DeviceMemory_Allocate, .ctx = call->frame->ctx, .alignment = XLA_ALIGNMENT,
           .size = (size_t)layout->size + SCRATCH_ALIGNMENT - XLA_ALIGNMENT);
  if (failed(api, api->XLA_FFI_DeviceMemory_Allocate(&asked)))
    return ext_fail(EXT_OUT_OF_MEMORY, "XLA could not allocate %zu bytes of scratch", asked.size);
  *data = (char *)asked.data + -(uintptr_t)asked.data % SCRATCH_ALIGNMENT;
  call->blocks->scratch = asked.data;
  call->blocks->scratch_bytes = asked.size;
  return EXT_OK;
}

/* XLA's allocator is ordered by the stream, so a kernel may still be using its scratch. */
static void free_blocks(xla_call *call) {
  const XLA_FFI_Api *api = call->frame->api;
  while (call->blocks) {
    xla_block *block = call->blocks;
    call->blocks = block->next;
    XLA_FFI_DeviceMemory_Free_Args freed =
        ARGS(XLA_FFI_DeviceMemory_Free, .ctx = call->frame->ctx, .size = block->scratch_bytes,
             .data = block->scratch);
    if (block->scratch) failed(api, api->XLA_FFI_DeviceMemory_Free(&freed));
    free(block);
  }
}

static ext_status run(xla_call *call) {
  ext_arg args[MAX_PARAMS];
  call->op = xla_find_op(xla_string(call->frame, "@library"), xla_string(call->frame, "@op"));
  if (!call->op) return ext_last_status();
  if (xla_read_arguments(call, args) != EXT_OK)
    return ext_fail(ext_last_status(), "%s: %s", call->op->name, ext_last_error());

  /* XLA's threads flush subnormals to zero, and so would those that OpenMP starts from them. */
  fenv_t environment;
  fegetenv(&environment);
  fesetenv(FE_DFL_ENV);
  ext_status status = ext_host_call(&call->host, call->op, call->op->arg_count, args);
  fesetenv(&environment);
  return status;
}

static ext_status run_on_gpu(xla_call *call) {
  const XLA_FFI_Api *api = call->frame->api;
  XLA_FFI_DeviceOrdinal_Get_Args device = ARGS(XLA_FFI_DeviceOrdinal_Get, .ctx = call->frame->ctx);
  XLA_FFI_Stream_Get_Args stream = ARGS(XLA_FFI_Stream_Get, .ctx = call->frame->ctx);
  if (failed(api, api->XLA_FFI_DeviceOrdinal_Get(&device)) ||
      failed(api, api->XLA_FFI_Stream_Get(&stream)))
    return ext_fail(EXT_RUNTIME_ERROR, "XLA called the GPU's handler with no device or stream");
  call->place = ext_gpu(device.device_ordinal);
  call->host.allocate = allocate_scratch;

  void *previous; /* this may be the thread on which Python makes its own calls */
  EXT_TRY(ext_host_stream(call->place, &previous));
  EXT_TRY(ext_set_stream(call->place, stream.stream));
  ext_status status = run(call);
  EXT_TRY(ext_set_stream(call->place, previous));
  return status;
}

/* XLA asks for this when a handler is registered, with nothing else in the frame. */
static bool gives_metadata(const XLA_FFI_CallFrame *frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata)
    return false;
  XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
  metadata->api_version =
      (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, API_MAJOR, API_MINOR};
  metadata->traits = 0;
  return true;
}

static XLA_FFI_Error *handle(const XLA_FFI_CallFrame *frame, ext_status (*runner)(xla_call *)) {
  if (gives_metadata(frame)) return NULL;
  xla_call call = {.host = {.destinations = xla_read_output, .takes_saved = true},
                   .frame = frame,
                   .place = ext_cpu()};
  ext_status status = runner(&call);
  free_blocks(&call);
  if (status == EXT_OK) return NULL;
  return frame->api->XLA_FFI_Error_Create(
      &ARGS(XLA_FFI_Error_Create, .message = ext_last_error(), .errc = code_of(status)));
}

XLA_FFI_Error *ext_xla_cpu(XLA_FFI_CallFrame *frame) { return handle(frame, run); }
XLA_FFI_Error *ext_xla_gpu(XLA_FFI_CallFrame *frame) { return handle(frame, run_on_gpu); }
