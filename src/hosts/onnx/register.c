/* Gives ONNX Runtime a domain for each loaded library. One set of callbacks serves every op. */
#include <pthread.h>

#include "hosts/onnx/onnx.h"

/* Before this release, a shape for an output that the node lacks ends the process. */
static const char first_to_check_outputs[] = "1.28";

/* Sessions point into it, so like its library it lasts as long as the process. */
typedef struct onnx_domain {
  struct onnx_domain *older;
  const OrtApi *api;
  const ext_library *library;
  OrtCustomOpDomain *domain;
  onnx_op ops[];
} onnx_domain;

static const ext_op *op_of(const OrtCustomOp *callbacks) {
  return ((const onnx_op *)callbacks)->op;
}

/* The fewest outputs that a node of this op can have. ONNX Runtime refuses one with fewer. */
static int least_outputs(const OrtCustomOp *callbacks) {
  const ext_op *op = op_of(callbacks);
  int64_t count = 0;
  for (int i = op->arg_count; !op->mistake && i < op->param_count - op->saved_count; i++) {
    const param *p = &op->params[i];
    if (p->gradient_of != NONE) p = &op->params[p->gradient_of];
    if (p->kind == PARAM_OUTPUT || !p->optional) count += p->is_list ? p->min_length : 1;
  }
  return (int)count;
}

static const char *name(const OrtCustomOp *callbacks) { return op_of(callbacks)->name; }
static size_t one(const OrtCustomOp *callbacks) { return (void)callbacks, 1; }
static int zero(const OrtCustomOp *callbacks) { return (void)callbacks, 0; }

static const char *provider(const OrtCustomOp *callbacks) {
  return ((const onnx_op *)callbacks)->is_for_gpu ? "CUDAExecutionProvider" : NULL;
}

static ONNXTensorElementDataType any_type(const OrtCustomOp *callbacks, size_t index) {
  return (void)callbacks, (void)index, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
}
static OrtCustomOpInputOutputCharacteristic variadic(const OrtCustomOp *callbacks, size_t index) {
  return (void)callbacks, (void)index, INPUT_OUTPUT_VARIADIC;
}
static OrtMemType default_memory(const OrtCustomOp *callbacks, size_t index) {
  return (void)callbacks, (void)index, OrtMemTypeDefault;
}

static const OrtCustomOp callbacks = {
    .version = ONNX_API,
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputTypeCount = one,
    .GetInputType = any_type,
    .GetInputCharacteristic = variadic,
    .GetInputMemoryType = default_memory,
    .GetVariadicInputMinArity = zero,
    .GetVariadicInputHomogeneity = zero,
    .GetOutputTypeCount = one,
    .GetOutputType = any_type,
    .GetOutputCharacteristic = variadic,
    .GetVariadicOutputMinArity = least_outputs,
    .GetVariadicOutputHomogeneity = zero,
    .InferOutputShapeFn = onnx_infer_shapes,
    .CreateKernelV2 = onnx_create_kernel,
    .KernelComputeV2 = onnx_compute,
    .KernelDestroy = onnx_destroy_kernel,
};

/* How many providers an op is offered to. Each is offered to the CPU provider, so that one with no
 * kernel there gets our own message. If it has none for the GPU, ONNX Runtime falls back on that
 * provider, and copies the tensors. */
static int providers_of(const ext_op *op) {
  bool runtime_has_cuda = ext_host_newest_op(ext_host_library("ext_tensor"))->def.gpu != NULL;
  return op->def.gpu && runtime_has_cuda ? 2 : 1;
}

static ext_status fill_domain(onnx_domain *made, const ext_op *newest, const char *release) {
  const OrtApi *api = made->api;
  bool checks_outputs = strverscmp(release, first_to_check_outputs) >= 0;
  ONNX_TRY(api, CreateCustomOpDomain(ext_library_name(made->library), &made->domain));
  onnx_op *next = made->ops;
  for (const ext_op *op = newest; op; op = op->older) {
    for (int i = 0; i < providers_of(op); i++, next++) {
      *next = (onnx_op){callbacks, api, op, .is_for_gpu = i == 1, .settable_outputs = SIZE_MAX};
      if (!checks_outputs) next->settable_outputs = (size_t)least_outputs(&next->callbacks);
      ONNX_TRY(api, CustomOpDomain_Add(made->domain, &next->callbacks));
    }
  }
  return EXT_OK;
}

static onnx_domain *make_domain(const OrtApiBase *base, const ext_library *library,
                                onnx_domain *older) {
  const ext_op *newest = ext_host_newest_op(library);
  size_t count = 0;
  for (const ext_op *op = newest; op; op = op->older) count += (size_t)providers_of(op);
  onnx_domain *made = malloc(sizeof *made + count * sizeof *made->ops);
  if (!made) return FAIL_NULL(EXT_OUT_OF_MEMORY, "there is no memory for a domain");
  *made = (onnx_domain){.older = older, .api = base->GetApi(ONNX_API), .library = library};
  if (fill_domain(made, newest, base->GetVersionString()) == EXT_OK) return made;
  made->api->ReleaseCustomOpDomain(made->domain);
  free(made);
  return NULL;
}

/* A process may hold more than one ONNX Runtime. */
static const onnx_domain *domain_for(const OrtApiBase *base, const ext_library *library) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static onnx_domain *newest;
  pthread_mutex_lock(&lock);
  onnx_domain *found = newest;
  while (found && (found->library != library || found->api != base->GetApi(ONNX_API)))
    found = found->older;
  if (!found) {
    found = make_domain(base, library, newest);
    if (found) newest = found;
  }
  pthread_mutex_unlock(&lock);
  return found;
}

/* Session options can neither take a domain twice nor drop one. So each library is noted in a
 * config entry, and a second registration is skipped. */
static ext_status add_library(OrtSessionOptions *options, const OrtApiBase *base,
                              const ext_library *library) {
  const OrtApi *api = base->GetApi(ONNX_API);
  ext_text key, note, noted;
  snprintf(key.chars, sizeof key.chars, "ext_tensor.%s", ext_library_name(library));
  snprintf(note.chars, sizeof note.chars, "%p", (const void *)library);
  size_t room = sizeof noted.chars;
  if (onnx_succeeded(api, api->GetSessionConfigEntry(options, key.chars, noted.chars, &room))) {
    if (same_name(note.chars, noted.chars)) return EXT_OK;
    return ext_fail(EXT_INVALID_ARGUMENT,
                    "these options hold another build of the library %s; register with new ones",
                    ext_library_name(library));
  }
  const onnx_domain *domain = domain_for(base, library);
  if (!domain) return ext_last_status();
  ONNX_TRY(api, AddSessionConfigEntry(options, key.chars, note.chars));
  return onnx_check(api, api->AddCustomOpDomain(options, domain->domain));
}

EXT_API OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
  if (!base->GetApi(ONNX_API))
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "ext_tensor needs ONNX Runtime 1.18 or later");
  ext_status status = EXT_OK;
  const ext_library *each = ext_host_next_library(NULL);
  for (; each && status == EXT_OK; each = ext_host_next_library(each))
    status = add_library(options, base, each);
  return onnx_status_of(base->GetApi(ONNX_API), status);
}
