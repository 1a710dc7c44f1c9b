/* ext_tensor._core, the C part of the Python package. It turns Python objects into the runtime's
 * tensors and arguments, calls the runtime, and turns the results back.
 *
 * The code is in layers, each a folder with one header. A file uses only the files that are listed
 * before it here, and so only its own layer and those above it in the table.
 *
 *   Layer         Job                                 Files, in order
 *   support/      errors, conversions, and reading    errors, objects, convert, capsule
 *                 DLPack capsules
 *   frameworks/   asks PyTorch, NumPy and the others  torch_native, torch, adapter, stream
 *                 about tensors, memory and streams
 *   tensor_type/  the class ext_tensor.Tensor         object, import, export, value, methods
 *   call/         the steps of one call of an op      state, operand, symbols, arguments, output,
 *                                                     route, record
 *   functions/    what the module offers to Python    op, infer, bound, library, runtime, tensors,
 *                                                     checker
 *   module.c      creates the module
 *
 * To follow a call of an op, start at call_op in functions/op.c. ../ext_tensor/_core.pyi describes
 * the module as Python sees it.
 *
 * Unless its comment says otherwise, a function follows Python's conventions: on failure it sets an
 * exception and returns -1 or NULL, and an object that it returns is a new reference. */
#pragma once

#include <Python.h> /* which must come before any standard header */
#include <dlpack/dlpack.h>

#include "dispatch/host.h"
