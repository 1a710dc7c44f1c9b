/* Carries faults (see ext_tensor/fault.h) from GPU kernels back to the caller.
 *
 * A kernel writes its fault into a record in pinned CPU memory, so a later call can check for one
 * with no CUDA call and no wait. Each stream has a record of its own, so that only the work which
 * follows a kernel raises its fault:
 *
 *   records   [ one for each stream, found through `owners` ][ a shared one for each GPU ]
 *
 * A graph may be replayed on any stream, so its kernels report to the GPU's shared record. So do
 * streams for which the table has no room. Only ext_synchronize, and the check at exit, read
 * that. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/runtime/runtime.h"

enum { STREAM_RECORDS = 4096, MAX_PROBES = 16, RECORDS = STREAM_RECORDS + MAX_GPUS };

static pthread_mutex_t records_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(ext_fault_record *) records; /* NULL until some kernel may report */

/* A hash table with linear probing, of the key of each record's stream. 0 is a free entry. Entries
 * are never removed. */
static atomic_uint_fast64_t owners[STREAM_RECORDS];
static atomic_uint_fast64_t call_count; /* the last serial number that a sink was given */
static bool check_each_call;

__attribute__((constructor)) static void read_environment(void) {
  const char *setting = getenv("EXT_TENSOR_SYNC");
  check_each_call = setting && *setting && strcmp(setting, "0") != 0;
}

/* A forked child does not inherit pinned memory. */
static void forget_records(void) { records = NULL; }

static void print_at_exit(void) { gpu_print_lost_faults(); }

static ext_status make_records(void) {
  cudaError_t error = cudaSuccess;
  pthread_mutex_lock(&records_lock);
  if (!records) {
    void *memory;
    size_t bytes = RECORDS * sizeof(ext_fault_record);
    int mode = gpu_relax_capture();
    error = cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
    gpu_restore_capture(mode);
    if (error == cudaSuccess) {
      records = memset(memory, 0, bytes);
      pthread_atfork(NULL, NULL, forget_records);
      atexit(print_at_exit); /* registered after CUDA's own exit handler, so it runs first */
    }
  }
  pthread_mutex_unlock(&records_lock);
  return cuda_status(error, "allocate the error record");
}

/* A nonzero key, from the stream's handle and the GPU's index. cudaStreamPerThread is a different
 * stream on each thread, so the address of a thread-local stands in for it. */
static uint64_t key_of_current_stream(ext_place gpu) {
  static _Thread_local char of_this_thread;
  void *stream = place_stream(gpu);
  uint64_t address = (uintptr_t)(stream == PER_THREAD_STREAM ? &of_this_thread : stream);
  return (address + 1) * MAX_GPUS + (uint64_t)gpu.index;
}

/* The record of the current stream. If it has none, it gets one if `may_add` and there is room;
 * otherwise the result is NULL. */
static ext_fault_record *find_record(ext_place gpu, bool may_add) {
  uint64_t key = key_of_current_stream(gpu), hash = key * UINT64_C(0x9e3779b97f4a7c15) >> 32;
  for (int probe = 0; probe < MAX_PROBES; probe++) {
    uint64_t at = (hash + (uint64_t)probe) % STREAM_RECORDS;
    uint_fast64_t owner = owners[at];
    if (!owner && !may_add) return NULL;
    if ((!owner && atomic_compare_exchange_strong(&owners[at], &owner, key)) || owner == key)
      return &records[at];
  }
  return NULL;
}

static ext_fault_record *shared_record(ext_place gpu) {
  return &records[STREAM_RECORDS + gpu.index];
}

ext_status gpu_open_fault_sink(ext_place gpu, const char *op, ext_fault_describer *describe,
                               ext_fault_sink *sink) {
  if (!records) EXT_TRY(make_records());
  bool in_graph = gpu_is_capturing(gpu);
  ext_fault_record *own = in_graph ? NULL : find_record(gpu, true);
  *sink =
      (ext_fault_sink){own ? own : shared_record(gpu), in_graph ? 0 : ++call_count, op, describe};
  return EXT_OK;
}

static bool is_ready(const ext_fault_record *record) {
  return record && __atomic_load_n(&record->state, __ATOMIC_RELAXED) == EXT_FAULT_READY;
}

/* Copies a record that is ready to `taken`, and empties it, unless another thread gets there first.
 * It reads the state before the compare-exchange, because one that fails still writes, which could
 * undo what the GPU is writing. */
static bool take_fault(ext_fault_record *record, ext_fault_record *taken) {
  uint32_t ready = EXT_FAULT_READY;
  if (!is_ready(record) || !__atomic_compare_exchange_n(&record->state, &ready, EXT_FAULT_BUSY,
                                                        false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
    return false;
  *taken = *record;
  __atomic_store_n(&record->state, EXT_FAULT_NONE, __ATOMIC_RELEASE);
  return true;
}

/* Raises a record's fault, if it has one, as that of an earlier call. */
static ext_status raise_late(ext_fault_record *record) {
  ext_fault_record taken;
  if (!take_fault(record, &taken)) return EXT_OK;
  int at = (int)(record - records);
  int index = at < STREAM_RECORDS ? (int)(owners[at] % MAX_GPUS) : at - STREAM_RECORDS;
  ext_status status = taken.describe(taken.fault);
  return ext_fail(status, "%s: %s (from an earlier call on cuda:%d%s)", taken.op, ext_last_error(),
                  index,
                  taken.call ? "; set EXT_TENSOR_SYNC=1 to raise it there" : ", in a CUDA graph");
}

ext_status gpu_raise_fault(ext_place gpu) {
  ext_fault_record *record = records ? find_record(gpu, false) : NULL;
  return is_ready(record) && !gpu_is_capturing(gpu) ? raise_late(record) : EXT_OK;
}

ext_status gpu_raise_any_fault(void) {
  for (int at = 0; records && at < RECORDS; at++) {
    if (at >= STREAM_RECORDS || owners[at]) EXT_TRY(raise_late(&records[at]));
  }
  return EXT_OK;
}

ext_status gpu_check_if_asked(ext_place gpu, bool is_asked) {
  if (!(is_asked || check_each_call) || gpu_is_capturing(gpu)) return EXT_OK;
  EXT_TRY(cuda_status(cudaStreamSynchronize(place_stream(gpu)), "run a kernel"));
  ext_fault_record taken;
  return records && take_fault(find_record(gpu, false), &taken) ? taken.describe(taken.fault)
                                                                : EXT_OK;
}

bool gpu_print_lost_faults(void) {
  if (!records) return false;
  for (uint64_t left = gpus_in_use(); left; left &= left - 1) {
    int index = __builtin_ctzll(left), previous;
    if (gpu_enter(index, &previous) != EXT_OK) continue;
    cudaDeviceSynchronize(); /* if that fails, the records still hold what came before */
    gpu_leave(index, previous);
  }
  bool found = false;
  for (int at = 0; at < RECORDS; at++) {
    if (raise_late(&records[at]) == EXT_OK) continue;
    fprintf(stderr, "ext_tensor: this error was never raised: %s\n", ext_last_error());
    found = true;
  }
  return found;
}
