/* What the process that runs `ext-tensor check` needs in order to watch a kernel. */
#include "extension.h" /* first, as Python.h must be */

#include <signal.h>
#include <unistd.h>

PyObject *watcher;
static int crash_report;

/* A kernel mostly crashes on a NULL that a failed call gave it, and that call has said why. */
static void report_crash(int number) {
  const char *message = ext_last_error(); /* NOLINT(bugprone-signal-handler): it only reads */
  if (write(crash_report, message, strlen(message)) < 0) _exit(1);
  raise(number);
}

PyObject *watch(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *allocate;
  if (!PyArg_ParseTuple(args, "Oi", &allocate, &crash_report)) return NULL;
  watcher = Py_NewRef(allocate);
  struct sigaction action = {.sa_handler = report_crash, .sa_flags = SA_RESETHAND};
  sigaction(SIGSEGV, &action, NULL);
  sigaction(SIGBUS, &action, NULL);
  Py_RETURN_NONE;
}

PyObject *watcher_allocate(const py_call *call, const ext_tensor *layout, int output, int64_t entry,
                           void **data) {
  const param *p = output == HOST_SCRATCH ? NULL : &call->op->params[call->op->arg_count + output];
  PyObject *tensor = PyObject_CallFunction(
      watcher, "zLsNN", p ? p->name : NULL, (long long)(p && p->is_list ? entry : -1),
      ext_dtype_name(layout->dtype), tuple_of_dims(layout->ndim, layout->shape),
      tuple_of_dims(layout->ndim, layout->strides));
  if (tensor) *data = tensor_unwrap(tensor)->data;
  return tensor;
}

PyObject *take_error(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  PyObject *message = PyUnicode_FromFormat("%s", ext_last_error());
  ext_fail(EXT_OK, "%s", "");
  return message;
}

static void release_buffer(void *buffer) { ext_tensor_release(buffer); }

/* The caller keeps the view within the buffer. */
PyObject *view_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
  PyObject *object;
  Py_ssize_t start;
  ext_dtype dtype;
  dim_list shape, strides;
  if (!PyArg_ParseTuple(args, "OnO&O&O&", &object, &start, parse_dtype, &dtype, parse_dims, &shape,
                        parse_dims, &strides))
    return NULL;
  ext_tensor *buffer = ext_tensor_share(tensor_unwrap(object));
  if (!buffer) return raise_last_error();
  ext_memory memory = {buffer->data + start, strides.dims, false, release_buffer, buffer};
  return tensor_wrap(ext_tensor_wrap(buffer->place, dtype, shape.ndim, shape.dims, memory));
}
