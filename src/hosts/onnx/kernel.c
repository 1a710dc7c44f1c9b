/* Runs a node: on ONNX Runtime's tensors, into outputs that it allocates. */
#include "hosts/onnx/onnx.h"

typedef struct onnx_kernel {
  onnx_node node;
  ext_place place;
  onnx_scratch *scratch; /* on a GPU */
  ext_tensor **scalars;  /* by input: a copy on the CPU to use in its place, or NULL */
  size_t output_count;
  ext_tensor **destinations; /* EXT_UNWANTED for an output with no name. The runtime writes none */
} onnx_kernel;

static ext_status borrow(const onnx_kernel *kernel, size_t index, const OrtValue *value,
                         ext_tensor *tensor) {
  const OrtApi *api = kernel->node.api;
  const param *p = onnx_input_param(&kernel->node, index);
  OrtTensorTypeAndShapeInfo *info;
  onnx_layout layout;
  void *data;
  if (!value) return ext_fail(EXT_INVALID_ARGUMENT, "%s has no value", p->name);
  ONNX_TRY(api, GetTensorMutableData((OrtValue *)value, &data));
  ONNX_TRY(api, GetTensorTypeAndShape(value, &info));
  ext_status status = onnx_read_layout(api, info, p->name, &layout);
  api->ReleaseTensorTypeAndShapeInfo(info);
  EXT_TRY(status);
  static max_align_t nothing; /* an empty tensor's data, without which it would be unallocated */
  return ext_host_wrap(tensor, kernel->place, layout.dtype, layout.ndim, layout.shape, NULL,
                       data ? data : &nothing);
}

/* A pointwise op's scalar may have a wider dtype than its other inputs, but only if it is on the
 * CPU. ONNX Runtime puts constants on the GPU, so scalar ones are copied back, once. One input must
 * stay there, or the call would run on the CPU. */
static ext_status fetch_constant_scalars(onnx_kernel *kernel, const OrtKernelInfo *info) {
  size_t count = kernel->node.input_count, left_on_gpu = count;
  for (size_t i = 0; i < count && left_on_gpu > 1; i++) {
    int is_constant;
    const OrtValue *value;
    ext_tensor on_gpu = {0};
    ONNX_TRY(kernel->node.api, KernelInfoGetConstantInput_tensor(info, i, &is_constant, &value));
    if (is_constant) EXT_TRY(borrow(kernel, i, value, &on_gpu));
    if (!is_constant || on_gpu.ndim > 0) continue;
    ext_tensor *scalar = kernel->scalars[i] = ext_tensor_new(ext_cpu(), on_gpu.dtype, 0, NULL);
    void *data = scalar ? ext_tensor_mutable_data(scalar, on_gpu.dtype) : NULL;
    if (!data) return ext_last_status();
    EXT_TRY(ext_host_fetch(data, on_gpu.data, kernel->place, ext_dtype_size(on_gpu.dtype)));
    left_on_gpu--;
  }
  return EXT_OK;
}

static ext_status read_kernel(const onnx_op *op, const OrtKernelInfo *info, onnx_kernel *kernel) {
  const OrtApi *api = op->api;
  size_t input_count;
  EXT_TRY(op_check_unambiguous(op->op));
  ONNX_TRY(api, KernelInfo_GetInputCount(info, &input_count));
  ONNX_TRY(api, KernelInfo_GetOutputCount(info, &kernel->output_count));
  EXT_TRY(onnx_read_node((onnx_source){api, .info = info}, op->op, input_count, &kernel->node));
  kernel->destinations =
      host_take_memory(&kernel->node.blocks, kernel->output_count, sizeof(ext_tensor *));
  kernel->scalars = host_take_memory(&kernel->node.blocks, input_count, sizeof(ext_tensor *));
  if (!kernel->destinations || !kernel->scalars) return EXT_OUT_OF_MEMORY;
  for (size_t i = 0, name_bytes; i < kernel->output_count; i++) {
    ONNX_TRY(api, KernelInfo_GetOutputName(info, i, NULL, &name_bytes));
    if (name_bytes == sizeof "") kernel->destinations[i] = EXT_UNWANTED;
  }
  if (!op->is_for_gpu) return EXT_OK;
  EXT_TRY(onnx_scratch_open(api, info, &kernel->scratch, &kernel->place));
  return op_is_pointwise(op->op) ? fetch_constant_scalars(kernel, info) : EXT_OK;
}

OrtStatus *onnx_create_kernel(const OrtCustomOp *callbacks, const OrtApi *api,
                              const OrtKernelInfo *info, void **kernel) {
  const onnx_op *op = (const onnx_op *)callbacks;
  onnx_kernel *made = calloc(1, sizeof *made);
  if (!made) return api->CreateStatus(ORT_FAIL, "there is no memory for a kernel");
  ext_status status = onnx_blame(op->op, read_kernel(op, info, made));
  if (status == EXT_OK) status = onnx_check_shapes(&made->node, info, made->output_count);
  if (status == EXT_OK) *kernel = made;
  if (status != EXT_OK) onnx_destroy_kernel(made);
  return onnx_status_of(api, status);
}

void onnx_destroy_kernel(void *given) {
  onnx_kernel *kernel = given;
  for (size_t i = 0; kernel->scalars && i < kernel->node.input_count; i++)
    ext_tensor_release(kernel->scalars[i]);
  if (kernel->scratch) onnx_scratch_close(kernel->scratch);
  host_free_memory(kernel->node.blocks);
  free(kernel);
}

/* A result that must be copied to the GPU. A call with no input tensor runs on the CPU, even under
 * the CUDA provider. */
typedef struct upload {
  struct upload *next;
  ext_tensor on_gpu, on_cpu;
} upload;

typedef struct onnx_call {
  ext_host host; /* first, so that its callbacks can find the rest */
  const onnx_kernel *kernel;
  OrtKernelContext *context;
  size_t first_of[MAX_PARAMS + 1]; /* where each output's entries start among the node's */
  ext_tensor *absent;
  void *stream;
  upload *uploads;
  host_block *blocks;
} onnx_call;

static ext_tensor **destinations_of(ext_host *host, int output, int64_t count) {
  onnx_call *run = (onnx_call *)host;
  const onnx_node *node = &run->kernel->node;
  const param *p = &node->op->params[node->op->arg_count + output];
  bool is_absent = p->gradient_of != NONE && node->args[p->gradient_of].count == 0;
  size_t first = run->first_of[output], end = first + (is_absent ? 0 : (size_t)count);
  size_t room = run->kernel->output_count;
  if (output + 1 == op_returned_count(node->op) ? end != room : end > room) {
    return FAIL_NULL(EXT_INVALID_ARGUMENT,
                     "the node has %zu outputs, but the op gives %zu, up to and including %s", room,
                     end, p->name);
  }
  run->first_of[output + 1] = end;
  return is_absent ? &run->absent : run->kernel->destinations + first;
}

/* Swaps `*data`, an output's memory on the GPU, for some on the CPU. */
static ext_status plan_upload(onnx_call *run, const ext_tensor *layout, void **data) {
  upload *made = host_take_memory(&run->blocks, 1, sizeof *made);
  void *on_cpu =
      host_take_memory(&run->blocks, (size_t)layout->size, ext_dtype_size(layout->dtype));
  if (!made || !on_cpu) return EXT_OUT_OF_MEMORY;
  EXT_TRY(ext_host_wrap(&made->on_gpu, run->kernel->place, layout->dtype, 1, &layout->size, NULL,
                        *data));
  EXT_TRY(ext_host_wrap(&made->on_cpu, ext_cpu(), layout->dtype, 1, &layout->size, NULL, on_cpu));
  made->next = run->uploads;
  run->uploads = made;
  *data = on_cpu;
  return EXT_OK;
}

static ext_status allocate(ext_host *host, const ext_tensor *layout, int output, int64_t entry,
                           void **data) {
  onnx_call *run = (onnx_call *)host;
  if (output == HOST_SCRATCH)
    return onnx_scratch_take(run->kernel->scratch, run, run->stream, (size_t)layout->size, data);
  const onnx_node *node = &run->kernel->node;
  OrtValue *value;
  EXT_TRY(onnx_check_output_dtype(&node->op->params[node->op->arg_count + output], layout->dtype));
  ONNX_TRY(node->api, KernelContext_GetOutput(run->context, run->first_of[output] + (size_t)entry,
                                              layout->shape, (size_t)layout->ndim, &value));
  ONNX_TRY(node->api, GetTensorMutableData(value, data));
  bool is_in_place = place_same(layout->place, run->kernel->place) || layout->size == 0;
  return is_in_place ? EXT_OK : plan_upload(run, layout, data);
}

static ext_status call(onnx_call *run) {
  const onnx_node *node = &run->kernel->node;
  ext_tensor *tensors = host_take_memory(&run->blocks, node->input_count, sizeof *tensors);
  const ext_tensor **inputs =
      host_take_memory(&run->blocks, node->input_count, sizeof(ext_tensor *));
  if (!tensors || !inputs) return EXT_OUT_OF_MEMORY;
  for (size_t i = 0; i < node->input_count; i++) {
    const OrtValue *value;
    ONNX_TRY(node->api, KernelContext_GetInput(run->context, i, &value));
    EXT_TRY(onnx_blame(node->op, borrow(run->kernel, i, value, &tensors[i])));
    inputs[i] = run->kernel->scalars[i] ? run->kernel->scalars[i] : &tensors[i];
  }
  ext_arg args[MAX_PARAMS];
  onnx_arguments(node, inputs, args);
  return ext_host_call(&run->host, node->op, node->arg_count, args);
}

/* Waits for a kernel that checks ids, as a bad one is found only when that kernel runs. Otherwise
 * this Run would give NaN, and the error would go to the next, which may be another user's. */
static ext_status call_on_gpu(onnx_call *run) {
  const onnx_kernel *kernel = run->kernel;
  void *previous; /* this may be the thread on which Python makes its own calls */
  run->host.awaits_bad_values = true;
  ONNX_TRY(kernel->node.api, KernelContext_GetGPUComputeStream(run->context, &run->stream));
  EXT_TRY(ext_host_stream(kernel->place, &previous));
  EXT_TRY(ext_set_stream(kernel->place, run->stream));
  ext_status status = call(run);
  for (upload *each = run->uploads; each && status == EXT_OK; each = each->next)
    status = onnx_blame(kernel->node.op, ext_tensor_copy_from(&each->on_gpu, &each->on_cpu));
  onnx_scratch_give_back(kernel->scratch, run);
  EXT_TRY(ext_set_stream(kernel->place, previous));
  return status;
}

OrtStatus *onnx_compute(void *kernel, OrtKernelContext *context) {
  onnx_call run = {.host = {.destinations = destinations_of, .allocate = allocate},
                   .kernel = kernel,
                   .context = context};
  ext_status status = place_is_gpu(run.kernel->place) ? call_on_gpu(&run) : call(&run);
  host_free_memory(run.blocks);
  return onnx_status_of(run.kernel->node.api, status);
}
