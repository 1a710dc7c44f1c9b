/* Creates the module ext_tensor._core. extension.h says how its code is arranged. */
#include "functions/functions.h"

static int add_functions(PyObject *module) {
  PyMethodDef *tables[] = {op_functions,      infer_functions,  bound_functions,  library_functions,
                           runtime_functions, tensor_functions, checker_functions};
  for (size_t i = 0; i < sizeof tables / sizeof(PyMethodDef *); i++) {
    if (PyModule_AddFunctions(module, tables[i]) < 0) return -1;
  }
  return 0;
}

PyMODINIT_FUNC PyInit__core(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ext_tensor._core",
                                   .m_size = -1};
  PyObject *module = PyModule_Create(&definition);
  if (module && (capsule_init() < 0 || tensor_type_add(module) < 0 || add_functions(module) < 0 ||
                 PyModule_AddStringConstant(module, "__version__", ext_version()) < 0 ||
                 PyModule_AddIntConstant(module, "ABI_VERSION", EXT_ABI_VERSION) < 0))
    Py_CLEAR(module);
  return module;
}
