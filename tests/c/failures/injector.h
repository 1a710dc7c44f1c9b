/* Makes the library's own calls of the allocator and of CUDA fail, and counts what it holds.
 *
 * The failure tests link a copy of the library whose objects are the real ones, with those calls
 * sent through wrappers. That copy also shows one GPU as three, of which the last has no
 * memory pools. */
#pragma once

#include <ext_tensor.h>

typedef enum fault_kind {
  ONE_ALLOCATION,
  EVERY_LATER_ALLOCATION,
  ONE_CUDA_CALL,
} fault_kind;

/* The call of this kind that comes after `skipped` others will fail. */
EXT_API void ext_injector_arm(fault_kind kind, long skipped);

/* Gives the name of the function that failed, or NULL if there were too few calls. */
EXT_API const char *ext_injector_disarm(void);

/* Blocks of CPU, pinned and GPU memory, and events. */
EXT_API long ext_injector_held(void);

/* This thread's current GPU, which may be -1 for none. */
EXT_API int ext_injector_current_gpu(void);
EXT_API void ext_injector_select_gpu(int gpu);

/* How many kernels were launched while a GPU was current. */
EXT_API long ext_injector_launches(int gpu);

/* How many of this thread's calls would have made a context on GPU 0. */
EXT_API long ext_injector_uses_of_first_gpu(void);

/* ---- For the wrappers ---- */

extern _Thread_local int current_gpu;

bool is_to_fail(bool is_cuda, const char *function);
void note_held(long change);

/* Starts the definition of what the library calls in place of `name`. CMakeLists.txt looks for
 * these lines. */
#define WRAP(type, name, ...)      \
  type __real_##name(__VA_ARGS__); \
  type __wrap_##name(__VA_ARGS__); \
  type __wrap_##name(__VA_ARGS__)
