/* CUDA graphs: whether a stream is being captured into one, and keeping memory alive for as long as
 * a graph may be replayed. */
#include <stdlib.h>

#include "base/error.h"
#include "cuda/runtime/runtime.h"

int gpu_relax_capture(void) {
  enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  return (int)mode;
}

void gpu_restore_capture(int mode) {
  enum cudaStreamCaptureMode restored = (enum cudaStreamCaptureMode)mode;
  cudaThreadExchangeStreamCaptureMode(&restored);
}

typedef struct capture_info {
  enum cudaStreamCaptureStatus status;
  unsigned long long id;
  cudaGraph_t graph;
} capture_info;

static cudaError_t query_capture(int index, void *stream, capture_info *info) {
  *info = (capture_info){.status = cudaStreamCaptureStatusNone};
  int previous;
  if (gpu_enter(index, &previous) != EXT_OK) return cudaErrorInvalidDevice;
#if CUDART_VERSION >= 13000
  cudaError_t error =
      cudaStreamGetCaptureInfo(stream, &info->status, &info->id, &info->graph, 0, 0, 0);
#else
  cudaError_t error =
      cudaStreamGetCaptureInfo(stream, &info->status, &info->id, &info->graph, 0, 0);
#endif
  if (error != cudaSuccess) cudaGetLastError();
  gpu_leave(index, previous);
  return error;
}

uint64_t gpu_capture_of(int index, void *stream) {
  capture_info info;
  if (!stream || query_capture(index, stream, &info) != cudaSuccess) return 0;
  /* CUDA's id is moved up by 1, so that 0 can mean none. */
  return info.status == cudaStreamCaptureStatusActive ? info.id + 1 : 0;
}

bool gpu_stream_is_capturing(int index, void *stream) {
  capture_info info;
  /* The error means that this is the legacy stream, which waits for one that is being captured. */
  return query_capture(index, stream, &info) == cudaErrorStreamCaptureImplicit ||
         info.status != cudaStreamCaptureStatusNone;
}

/* A reference that a graph holds to an object of ours, through a CUDA "user object". */
typedef struct graph_reference {
  gpu_retired_memory retired; /* first, so that its callback can find the rest */
  void (*release)(void *);
  void *object;
} graph_reference;

static void release_reference(gpu_retired_memory *retired) {
  graph_reference *reference = (graph_reference *)retired;
  if (reference->release) reference->release(reference->object);
  free(reference);
}

/* This runs on a thread of the driver's, which must not call CUDA. So it only queues the
 * release. */
static void on_graph_destroyed(void *given) {
  retired_mark_ready(&((graph_reference *)given)->retired);
}

ext_status gpu_tie_to_graph(int index, void *stream, void (*release)(void *), void *object) {
  capture_info info;
  EXT_TRY(
      cuda_status(query_capture(index, stream, &info), "find the graph that is being captured"));
  int previous;
  EXT_TRY(gpu_enter(index, &previous));
  graph_reference *reference = malloc(sizeof *reference);
  cudaUserObject_t user = NULL;
  cudaError_t error = cudaSuccess;
  if (reference) {
    *reference = (graph_reference){
        {.index = index, .is_foreign = true, .finish = release_reference}, NULL, object};
    error = cudaUserObjectCreate(&user, reference, on_graph_destroyed, 1,
                                 cudaUserObjectNoDestructorSync);
  }
  /* `release` is set only once the graph holds the user object. Otherwise, releasing that just
   * frees the reference. */
  if (user) {
    error = cudaGraphRetainUserObject(info.graph, user, 1, 0);
    if (error == cudaSuccess) reference->release = release;
    cudaUserObjectRelease(user, 1);
  } else {
    free(reference);
  }
  gpu_leave(index, previous);
  return reference ? cuda_status(error, "tie memory to a graph")
                   : error_no_memory(sizeof *reference);
}
