/* The module's functions for the runtime as a whole: its threads, its GPUs, and the end of the
 * process. */
#include <ext_tensor/isa.h>

#include "functions/functions.h"

static PyObject *none_unless_failed(ext_status status) {
  return status == EXT_OK ? Py_NewRef(Py_None) : raise_last_error();
}

static PyObject *set_num_threads(PyObject *Py_UNUSED(module), PyObject *argument) {
  int count;
  if (PyArg_Parse(argument, "i", &count)) return none_unless_failed(ext_set_num_threads(count));
  add_error_context("set_num_threads", "count", -1);
  return NULL;
}

static PyObject *get_num_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return PyLong_FromLong(ext_num_threads());
}

static PyObject *cpu_isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return PyUnicode_FromString(ext_isa_name(ext_cpu_isa()));
}

static PyObject *gpu_count(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return PyLong_FromLong(ext_gpu_count());
}

static PyObject *describe_gpu(PyObject *Py_UNUSED(module), PyObject *argument) {
  int index, architecture;
  ext_text name;
  if (!PyArg_Parse(argument, "i", &index)) return NULL;
  if (ext_host_describe_gpu(index, &name, &architecture) != EXT_OK) return raise_last_error();
  return Py_BuildValue("si", name.chars, architecture);
}

static PyObject *wait_without_gil(ext_status (*wait)(void)) {
  PyThreadState *paused = PyEval_SaveThread();
  ext_status status = wait();
  PyEval_RestoreThread(paused);
  return none_unless_failed(status);
}

static PyObject *synchronize(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return wait_without_gil(ext_synchronize);
}

static PyObject *release_cached_memory(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  return wait_without_gil(ext_release_cached_memory);
}

/* An exit handler. Calling exit from one is safe in glibc, which goes on with the other
 * handlers. */
static void turn_success_into_failure(int status, void *unused) {
  (void)unused;
  if (status == 0) exit(EXIT_FAILURE);
}

static PyObject *finish(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
  PyThreadState *paused = PyEval_SaveThread();
  bool found_fault = ext_host_finish();
  PyEval_RestoreThread(paused);
  /* This runs as one of Python's atexit functions, which can't change the exit status. */
  if (found_fault) on_exit(turn_success_into_failure, NULL);
  return PyBool_FromLong(found_fault);
}

PyMethodDef runtime_functions[] = {
    {"set_num_threads", set_num_threads, METH_O,
     "set_num_threads(count, /)\n--\n\nSets the CPU threads that one call may use."},
    {"get_num_threads", get_num_threads, METH_NOARGS,
     "get_num_threads()\n--\n\nThe CPU threads that one call may use."},
    {"cpu_isa", cpu_isa, METH_NOARGS,
     "cpu_isa()\n--\n\nThe instruction set in use: 'baseline', 'avx2' or 'avx512'."},
    {"gpu_count", gpu_count, METH_NOARGS, "gpu_count()\n--\n\nThe GPUs that this build can use."},
    {"describe_gpu", describe_gpu, METH_O, NULL},
    {"swap_stream", swap_stream, METH_VARARGS, NULL},
    {"synchronize", synchronize, METH_NOARGS,
     "synchronize()\n--\n\nWaits for the GPUs, and raises a bad value that a kernel met."},
    {"release_cached_memory", release_cached_memory, METH_NOARGS,
     "release_cached_memory()\n--\n\nWaits for the GPUs, and frees the memory that was kept for "
     "reuse."},
    {"finish", finish, METH_NOARGS, NULL},
    {0},
};
