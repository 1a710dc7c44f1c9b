/* Runs an ONNX model that uses ext_tensor's ops, with no Python in the process.
 *
 *     example_run_model [--cuda] MODEL [OP_LIBRARY...] < inputs > outputs
 *
 * Each tensor is a line of text: its name, "float" or "int64", its rank, its sizes and its values.
 * This one has the shape [1, 3]:
 *
 *     x float 2  1 3  -1.5 0 2
 *
 * Only a few lines of main() concern ext_tensor. The rest is ordinary use of ONNX Runtime's C API.
 */
#include <ext_tensor.h>
#include <inttypes.h>
#include <onnxruntime_c_api.h>
#include <stdlib.h>
#include <string.h>

/* The adapter's one function, in libext_tensor_onnx. A program that does not link to that library
 * can pass its path to RegisterCustomOpsLibrary_V2 instead, which calls this. */
OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base);

static const OrtApi *ort;
static OrtAllocator *allocator;

static void require(bool holds, const char *problem) {
  if (holds) return;
  fprintf(stderr, "error: %s\n", problem);
  exit(1);
}

/* ONNX Runtime's calls give NULL on success. */
static void check(OrtStatus *status) {
  require(!status, status ? ort->GetErrorMessage(status) : "");
}

static double read_number(void) {
  char word[64], *end;
  require(scanf("%63s", word) == 1, "an input is cut short");
  double number = strtod(word, &end);
  require(!*end, "an input holds a word that is not a number");
  return number;
}

/* Reads the rest of a tensor's line, after its name and type. */
static OrtValue *read_tensor(const char *type) {
  bool is_float = strcmp(type, "float") == 0;
  require(is_float || strcmp(type, "int64") == 0, "an input is neither float nor int64");
  int64_t shape[EXT_MAX_NDIM];
  double rank = read_number();
  require(rank >= 0 && rank <= EXT_MAX_NDIM, "an input's rank is out of range");
  size_t ndim = (size_t)rank, size = 1;
  for (size_t d = 0; d < ndim; d++) {
    shape[d] = (int64_t)read_number();
    size *= (size_t)shape[d];
  }

  OrtValue *tensor;
  void *data;
  check(ort->CreateTensorAsOrtValue(
      allocator, shape, ndim,
      is_float ? ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT : ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
      &tensor));
  check(ort->GetTensorMutableData(tensor, &data));
  for (size_t i = 0; i < size; i++) {
    if (is_float) ((float *)data)[i] = (float)read_number();
    if (!is_float) ((int64_t *)data)[i] = (int64_t)read_number();
  }
  return tensor;
}

static void print_tensor(const char *name, OrtValue *tensor) {
  OrtTensorTypeAndShapeInfo *info;
  ONNXTensorElementDataType type;
  int64_t shape[EXT_MAX_NDIM];
  size_t ndim, size;
  void *data;
  check(ort->GetTensorMutableData(tensor, &data));
  check(ort->GetTensorTypeAndShape(tensor, &info));
  check(ort->GetTensorElementType(info, &type));
  check(ort->GetTensorShapeElementCount(info, &size));
  check(ort->GetDimensionsCount(info, &ndim));
  require(ndim <= EXT_MAX_NDIM, "an output's rank is out of range");
  check(ort->GetDimensions(info, shape, ndim));
  ort->ReleaseTensorTypeAndShapeInfo(info);

  bool is_float = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  require(is_float || type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
          "an output is neither float nor int64");
  printf("%s %s %zu", name, is_float ? "float" : "int64", ndim);
  for (size_t d = 0; d < ndim; d++) printf(" %" PRId64, shape[d]);
  for (size_t i = 0; i < size; i++) {
    if (is_float) printf(" %.9g", ((float *)data)[i]);
    if (!is_float) printf(" %" PRId64, ((int64_t *)data)[i]);
  }
  printf("\n");
}

/* Reads every input, runs the model once, and prints every output. */
static void run_once(OrtSession *session) {
  OrtIoBinding *binding;
  check(ort->CreateIoBinding(session, &binding));
  char name[256], type[8];
  while (scanf("%255s %7s", name, type) == 2) {
    OrtValue *input = read_tensor(type);
    check(ort->BindInput(binding, name, input));
    ort->ReleaseValue(input);
  }

  /* Ask for the outputs on the CPU, wherever the model runs, so that they can be printed. */
  const OrtMemoryInfo *cpu;
  size_t count;
  char *output_name;
  check(ort->AllocatorGetInfo(allocator, &cpu));
  check(ort->SessionGetOutputCount(session, &count));
  for (size_t i = 0; i < count; i++) {
    check(ort->SessionGetOutputName(session, i, allocator, &output_name));
    check(ort->BindOutputToDevice(binding, output_name, cpu));
    allocator->Free(allocator, output_name);
  }

  OrtValue **outputs;
  check(ort->RunWithBinding(session, NULL, binding));
  check(ort->GetBoundOutputValues(binding, allocator, &outputs, &count));
  for (size_t i = 0; i < count; i++) {
    check(ort->SessionGetOutputName(session, i, allocator, &output_name));
    print_tensor(output_name, outputs[i]);
    allocator->Free(allocator, output_name);
    ort->ReleaseValue(outputs[i]);
  }
  allocator->Free(allocator, outputs);
  ort->ReleaseIoBinding(binding);
}

int main(int argc, char **argv) {
  bool on_gpu = argc >= 2 && strcmp(argv[1], "--cuda") == 0;
  argc -= on_gpu;
  argv += on_gpu;
  require(argc >= 2, "pass a model, and then any op libraries that it needs");
  OrtEnv *env;
  OrtSessionOptions *options;
  OrtSession *session;
  ort = OrtGetApiBase()->GetApi(18); /* that of 1.18, the oldest release that the adapter serves */
  require(ort != NULL, "this ONNX Runtime is older than 1.18");
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env));
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->CreateSessionOptions(&options));
  OrtCUDAProviderOptions cuda = {.gpu_mem_limit = SIZE_MAX, .do_copy_in_default_stream = true};
  if (on_gpu) check(ort->SessionOptionsAppendExecutionProvider_CUDA(options, &cuda));

  /* This is all that ext_tensor adds: load the op libraries, and then register their ops. */
  for (int i = 2; i < argc; i++) {
    const ext_library *library = ext_library_load(argv[i]);
    require(library != NULL, ext_last_error());
  }
  check(RegisterCustomOps(options, OrtGetApiBase()));

  check(ort->CreateSession(env, argv[1], options, &session));
  run_once(session);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  return 0;
}
