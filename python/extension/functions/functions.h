/* The last layer (see extension.h): the functions of the module, in a table for each file.
 * ext_tensor/_core.pyi says what each of them does. */
#pragma once

#include "call/call.h"

extern PyMethodDef op_functions[];
extern PyMethodDef infer_functions[];
extern PyMethodDef bound_functions[];
extern PyMethodDef library_functions[];
extern PyMethodDef runtime_functions[];
extern PyMethodDef tensor_functions[];
extern PyMethodDef checker_functions[];
