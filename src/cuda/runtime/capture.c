/* CUDA graphs: whether one is being captured, and keeping memory alive for one. */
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

typedef struct capture {
  enum cudaStreamCaptureStatus status;
  unsigned long long id;
  cudaGraph_t graph;
} capture;

static cudaError_t ask(int index, void *stream, capture *c) {
  *c = (capture){.status = cudaStreamCaptureStatusNone};
  int previous;
  if (gpu_enter(index, &previous) != EXT_OK) return cudaErrorInvalidDevice;
#if CUDART_VERSION >= 13000
  cudaError_t error = cudaStreamGetCaptureInfo(stream, &c->status, &c->id, &c->graph, 0, 0, 0);
#else
  cudaError_t error = cudaStreamGetCaptureInfo(stream, &c->status, &c->id, &c->graph, 0, 0);
#endif
  if (error != cudaSuccess) cudaGetLastError();
  gpu_leave(index, previous);
  return error;
}

uint64_t gpu_capture_of(int index, void *stream) {
  capture c;
  if (!stream || ask(index, stream, &c) != cudaSuccess) return 0;
  return c.status == cudaStreamCaptureStatusActive ? c.id + 1 : 0;
}

bool gpu_stream_is_capturing(int index, void *stream) {
  capture c;
  /* The error means that this is the legacy stream, which waits for one that is being captured. */
  return ask(index, stream, &c) == cudaErrorStreamCaptureImplicit ||
         c.status != cudaStreamCaptureStatusNone;
}

typedef struct tie {
  gpu_retiree retiree; /* first, so that its callback can find the rest */
  void (*release)(void *);
  void *object;
} tie;

static void untie(gpu_retiree *retiree) {
  tie *t = (tie *)retiree;
  if (t->release) t->release(t->object);
  free(t);
}

/* This runs on a thread of the driver's, which must not call CUDA. */
static void on_graph_destroyed(void *given) { retiree_is_ready(&((tie *)given)->retiree); }

ext_status gpu_tie_to_graph(int index, void *stream, void (*release)(void *), void *object) {
  capture c;
  EXT_TRY(cuda_status(ask(index, stream, &c), "find the graph that is being captured"));
  int previous;
  EXT_TRY(gpu_enter(index, &previous));
  tie *t = malloc(sizeof *t);
  cudaUserObject_t user = NULL;
  cudaError_t error = cudaSuccess;
  if (t) {
    *t = (tie){{.index = index, .is_foreign = true, .finish = untie}, NULL, object};
    error = cudaUserObjectCreate(&user, t, on_graph_destroyed, 1, cudaUserObjectNoDestructorSync);
  }
  if (user) {
    error = cudaGraphRetainUserObject(c.graph, user, 1, 0);
    if (error == cudaSuccess) t->release = release;
    cudaUserObjectRelease(user, 1);
  } else {
    free(t);
  }
  gpu_leave(index, previous);
  return t ? cuda_status(error, "tie memory to a graph") : error_no_memory(sizeof *t);
}
