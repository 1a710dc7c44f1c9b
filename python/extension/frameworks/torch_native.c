/* Asks PyTorch's C and C++ libraries about a tensor and about this thread's modes. Every call has
 * such questions, and asking them through Python costs more than a small op does.
 *
 * Nothing is linked. The functions are looked up in the loaded libraries, and if any is missing,
 * every call goes through PyTorch's dispatcher. */
#include "frameworks/frameworks.h" /* first, as Python.h must be */

#include <dlfcn.h>

enum {
  INTERCEPTING_KEYS = 3, /* as many as native_layout gives */
  SCALAR_TYPES = 64, /* a bound on PyTorch's numbers for dtypes; any above it is unknown to us */
};

bool native_is_ready;

/* Where PyTorch keeps what we read, as native_layout in _torch_private.py has found it:
 *
 *   the Python object --tensor_offset--> at::Tensor, a pointer to the
 *   TensorImpl --------keys_offset-----> its set of dispatch keys, 64 bits
 *
 * The dispatch keys say what kind of tensor it is: on which device, whether sparse, and so on. */
static struct {
  Py_ssize_t tensor_offset, keys_offset;
  unsigned long long cpu_keys,
      gpu_keys;                     /* the sets of an ordinary tensor, less the harmless keys */
  unsigned long long harmless_keys; /* autograd's and autocast's */
  unsigned short intercepting_keys[INTERCEPTING_KEYS]; /* on while a tracer or a transform is */
} layout;

static ext_dtype dtypes[SCALAR_TYPES]; /* ours, by PyTorch's number */

static struct {
  /* C++ functions, whose addresses come from native_layout. */
  bool (*includes_key)(uint16_t key);
  int64_t (*count_dispatch_modes)(void);
  bool (*has_function_mode)(void);
  bool (*is_grad_enabled)(void);
  bool (*requires_grad)(const void *impl);
  bool (*is_profiling)(void);
  /* Functions of the stable C ABI. They take an at::Tensor's address, and return 0 on success. */
  int32_t (*data)(const void *tensor, void **data);
  int32_t (*dtype)(const void *tensor, int32_t *scalar_type);
  int32_t (*gpu)(const void *tensor, int32_t *index);
  int32_t (*ndim)(const void *tensor, int64_t *ndim);
  int32_t (*shape)(const void *tensor, int64_t **shape);
  int32_t (*strides)(const void *tensor, int64_t **strides);
  int32_t (*storage_offset)(const void *tensor, int64_t *offset);
} torch;

static const struct {
  void *destination;
  const char *name;
} c_functions[] = {
    {&torch.data, "aoti_torch_get_data_ptr"},
    {&torch.dtype, "aoti_torch_get_dtype"},
    {&torch.gpu, "aoti_torch_get_device_index"},
    {&torch.ndim, "aoti_torch_get_dim"},
    {&torch.shape, "aoti_torch_get_sizes"},
    {&torch.strides, "aoti_torch_get_strides"},
    {&torch.storage_offset, "aoti_torch_get_storage_offset"},
};

static bool look_up(void *library, const char *name, void *destination) {
  void *function = dlsym(library, name);
  memcpy(destination, &function, sizeof function);
  return function != NULL;
}

static bool find_functions(void *library) {
  for (size_t i = 0; i < sizeof c_functions / sizeof *c_functions; i++) {
    if (!look_up(library, c_functions[i].name, c_functions[i].destination)) return false;
  }
  for (int dtype = EXT_BOOL; dtype < DTYPE_END; dtype++) {
    ext_text name;
    int32_t (*scalar_type)(void);
    snprintf(name.chars, sizeof name.chars, "aoti_torch_dtype_%s",
             ext_dtype_name((ext_dtype)dtype));
    if (look_up(library, name.chars, &scalar_type) && (uint32_t)scalar_type() < SCALAR_TYPES)
      dtypes[scalar_type()] = (ext_dtype)dtype;
  }
  return true;
}

static int parse_address(PyObject *number, void *destination) {
  void *address = PyLong_AsVoidPtr(number);
  memcpy(destination, &address, sizeof address);
  return !PyErr_Occurred();
}

int native_load(PyObject *given) {
  PyObject *library;
  unsigned short *keys = layout.intercepting_keys;
  if (!PyArg_ParseTuple(given, "Onn(KKK)(HHH)(O&O&O&O&O&O&)", &library, &layout.tensor_offset,
                        &layout.keys_offset, &layout.cpu_keys, &layout.gpu_keys,
                        &layout.harmless_keys, &keys[0], &keys[1], &keys[2], parse_address,
                        &torch.includes_key, parse_address, &torch.count_dispatch_modes,
                        parse_address, &torch.has_function_mode, parse_address,
                        &torch.is_grad_enabled, parse_address, &torch.requires_grad, parse_address,
                        &torch.is_profiling))
    return -1;
  native_is_ready = find_functions(PyLong_AsVoidPtr(library));
  return 0;
}

/* The address of the at::Tensor in a Python tensor. */
static const char *const *tensor_in(PyObject *object) {
  return (const char *const *)((char *)object + layout.tensor_offset);
}

bool native_is_intercepted(void) {
  for (int i = 0; i < INTERCEPTING_KEYS; i++) {
    if (torch.includes_key(layout.intercepting_keys[i])) return true;
  }
  return torch.count_dispatch_modes() > 0 || torch.has_function_mode();
}

bool native_is_profiling(void) { return torch.is_profiling(); }

/* A tensor's dispatch keys, less the harmless ones. If any is left besides the device's, the tensor
 * is lazily negated, sparse, a wrapper or the like. */
static uint64_t keys_of(const char *const *tensor) {
  uint64_t keys;
  memcpy(&keys, *tensor + layout.keys_offset, sizeof keys);
  return keys & ~layout.harmless_keys;
}

static ext_dtype dtype_of(const char *const *tensor) {
  int32_t scalar_type;
  if (torch.dtype(tensor, &scalar_type) || (uint32_t)scalar_type >= SCALAR_TYPES)
    return EXT_NO_DTYPE;
  return dtypes[scalar_type];
}

native_facts native_facts_of(PyObject *object) {
  const char *const *tensor = tensor_in(object);
  uint64_t keys = keys_of(tensor);
  return (native_facts){.is_ordinary = keys == layout.cpu_keys || keys == layout.gpu_keys,
                        .is_on_gpu = keys == layout.gpu_keys,
                        .needs_gradient = torch.requires_grad(*tensor) && torch.is_grad_enabled(),
                        .dtype = dtype_of(tensor)};
}

bool native_describe(PyObject *object, ext_tensor *described) {
  const char *const *tensor = tensor_in(object);
  uint64_t keys = keys_of(tensor);
  if (keys != layout.cpu_keys && keys != layout.gpu_keys) return false;

  void *data;
  int64_t ndim, *shape, *strides, offset;
  ext_place place = {keys == layout.cpu_keys ? EXT_PLACE_CPU : EXT_PLACE_GPU, 0};
  if (torch.data(tensor, &data) || torch.ndim(tensor, &ndim) || torch.shape(tensor, &shape) ||
      torch.strides(tensor, &strides) || torch.storage_offset(tensor, &offset) ||
      (place_is_gpu(place) && torch.gpu(tensor, &place.index)))
    return false;
  ext_dtype dtype = dtype_of(tensor);
  /* If the storage has no memory, a view's address is its offset from NULL. */
  if (offset != 0 && (uintptr_t)data == (uintptr_t)offset * ext_dtype_size(dtype)) return false;
  return dtype && ext_host_wrap(described, place, dtype, (int)ndim, shape, strides, data) == EXT_OK;
}
