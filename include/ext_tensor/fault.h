/* "Faults": bad values that only a kernel can see, such as an id out of range.
 *
 * An op describes a fault with a few integers, and has a function that turns them into an error:
 *
 *   static ext_status describe(ext_fault fault) {
 *     return ext_fail(EXT_OUT_OF_RANGE, "the id %lld is too large", (long long)fault.values[0]);
 *   }
 *
 * A CPU kernel returns that function's result. A GPU kernel runs after its call has returned, so it
 * can't. Its launcher opens a sink with ext_fault_sink_open, the kernel passes the integers to
 * ext::report (ext_tensor/cuda.cuh), and a later call on that stream raises the same message. */
#ifndef EXT_TENSOR_FAULT_H
#define EXT_TENSOR_FAULT_H

#include <ext_tensor.h>

EXT_BEGIN_C

/* What these integers mean is up to the op. Frozen. */
typedef struct ext_fault {
  int64_t values[8];
} ext_fault;

/* Calls ext_fail with a message for the fault, and returns its status. It runs on the CPU. */
typedef ext_status ext_fault_describer(ext_fault fault);

/* Where a GPU kernel reports. Pass it by value. Frozen, and its fields are internal. */
typedef struct ext_fault_sink {
  struct ext_fault_record *record;
  uint64_t call; /* the call's serial number; 0 in a CUDA graph, whose every replay may report */
  const char *op;
  ext_fault_describer *describe;
} ext_fault_sink;

/* Fills in `sink` for the kernels that this call launches. The call must be on a GPU. */
EXT_API EXT_MUST_USE ext_status ext_fault_sink_open(ext_call *call, ext_fault_describer *describe,
                                                    ext_fault_sink *sink);

/* ---- Internal: what ext::report writes ----------------------------------------------------- */

enum { EXT_FAULT_NONE, EXT_FAULT_BUSY, EXT_FAULT_READY };

/* Each stream has one, in CPU memory that the GPU can write. The first report stays until it is
 * raised. It may grow at its end, as the runtime allocates it, but older libraries won't fill in a
 * new field. */
typedef struct ext_fault_record {
  uint32_t state; /* NONE; BUSY while it is written or read; READY when it holds a report */
  uint64_t call;  /* kept after raising, so that a kernel which is still running reports once */
  const char *op;
  ext_fault_describer *describe;
  ext_fault fault;
} ext_fault_record;

EXT_END_C

#endif
