/* ext_tensor: a tensor for the CPU and the GPU, and operators that are written once.
 *
 * This header has the tensor, DLPack, calling an op by name, and writing an op, in that order. It
 * needs no CUDA, DLPack or Python header. docs/tensor.md is its manual.
 *
 * Conventions:
 *  - A call that makes something returns NULL on failure. The others return an ext_status.
 *    Either way, ext_last_error() says why. Nothing aborts or exits. Nothing is printed
 *    either, with one exception: an error that a GPU kernel found, such as an id out of range, and
 *    that no call has returned by the time the process ends.
 *  - A NULL argument fails the call unless its comment allows it. A getter then gives 0 or NULL.
 *  - The caller owns each `ext_tensor *` that a call returns, and releases it. The exception is
 *    those that an ext_call gives a kernel. Arguments are only borrowed, unless the comment says
 * otherwise.
 *  - A tensor's size, strides and offsets count elements, never bytes.
 *  - Threads may read one handle at once. A call that changes a handle needs it to itself.
 *
 * What later releases keep, here and in ext_tensor/:
 *  - Every name, but for the internal ones: those that end in `_`, and those that a comment calls
 *    "internal". Only these headers' own macros and inline code may use them.
 *  - All that is compiled into a program or an op library, internal or not. Each struct is either
 *    "frozen" or "may grow at its end". An enum may gain values. */
#ifndef EXT_TENSOR_H
#define EXT_TENSOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "ext_tensor/detail/dtypes.h"

#ifdef __cpp_exceptions
#include <exception>
#include <new>
#endif

#define EXT_VERSION "0.2.0"
#define EXT_ABI_VERSION 1 /* an op library loads in a runtime with this number or a higher one */
#define EXT_MAX_NDIM 32

/* Internal. */
#define EXT_API __attribute__((visibility("default")))
#define EXT_HIDDEN __attribute__((visibility("hidden")))
#define EXT_MUST_USE __attribute__((warn_unused_result))

/* Around declarations that C files share with C++ or CUDA ones. */
#ifdef __cplusplus
#define EXT_BEGIN_C extern "C" {
#define EXT_END_C }
#else
#define EXT_BEGIN_C
#define EXT_END_C
#endif

EXT_BEGIN_C

/* ---- Errors -------------------------------------------------------------------------------- */

typedef enum ext_status {
  EXT_OK = 0,
  EXT_INVALID_ARGUMENT, /* a shape, place or value; ValueError in Python */
  EXT_WRONG_TYPE,       /* a dtype, or the kind or name of an argument; TypeError */
  EXT_OUT_OF_RANGE,     /* an index; IndexError */
  EXT_BAD_BUFFER,       /* memory that cannot be exchanged or written; BufferError */
  EXT_OUT_OF_MEMORY,    /* MemoryError */
  EXT_RUNTIME_ERROR,    /* CUDA, the environment, or a mistake in an op; RuntimeError */
} ext_status;

/* This thread's latest failure. Success does not clear it; the next failure overwrites the text. */
EXT_API const char *ext_last_error(void);
EXT_API ext_status ext_last_status(void);

/* Records a failure for this thread, and returns `status`. */
EXT_API ext_status ext_fail(ext_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Returns from the calling function if `expression` gives a status other than EXT_OK. */
#define EXT_TRY(expression)                      \
  do {                                           \
    ext_status ext_tried_ = (expression);        \
    if (ext_tried_ != EXT_OK) return ext_tried_; \
  } while (0)

/* ---- Dtypes -------------------------------------------------------------------------------- */

/* A dtype's constant is EXT_ and then its name in capitals, as in EXT_FLOAT32, EXT_INT64 and
 * EXT_FLOAT8_E4M3FN. docs/tensor.md describes them all. */
#define EXT_ENUMERATOR_(constant, ...) constant,
typedef enum ext_dtype {
  EXT_NO_DTYPE = 0, /* what a failed lookup gives */
  EXT_DTYPES_(EXT_ENUMERATOR_)
} ext_dtype;

/* Internal: one past the last dtype, which is the length of a table that dtypes index. */
#define EXT_PLUS_ONE_(...) +1 /* NOLINT(bugprone-macro-parentheses): it is a term of a sum */
#define EXT_DTYPE_END_ (1 EXT_DTYPES_(EXT_PLUS_ONE_))

EXT_API const char *ext_dtype_name(ext_dtype dtype);     /* "float32", or "invalid"; never NULL */
EXT_API size_t ext_dtype_size(ext_dtype dtype);          /* in bytes; 0 if invalid */
EXT_API ext_dtype ext_dtype_from_name(const char *name); /* in any letter case */

/* ---- Places, streams and threads ----------------------------------------------------------- */

typedef enum ext_place_kind { EXT_PLACE_CPU = 0, EXT_PLACE_GPU } ext_place_kind;

/* Frozen. */
typedef struct ext_place {
  ext_place_kind kind;
  int index; /* CUDA's device number; 0 for the CPU */
} ext_place;

EXT_API ext_place ext_cpu(void);
EXT_API ext_place ext_gpu(int index);
EXT_API bool ext_place_equal(ext_place a, ext_place b);

/* 0 with no GPU, no driver, or a build without CUDA. */
EXT_API int ext_gpu_count(void);

/* Each thread has a current cudaStream_t per GPU, on which its calls queue their work. It starts
 * as NULL, the legacy default stream. A stream must outlive the storage made or imported on it. */
EXT_API EXT_MUST_USE ext_status ext_set_stream(ext_place gpu, void *stream);

/* Waits for every GPU that this library has used, and raises a bad value that a kernel met, on any
 * stream or in a graph. */
EXT_API EXT_MUST_USE ext_status ext_synchronize(void);

/* Waits likewise, and gives the system the GPU memory and pinned memory that was kept for reuse. */
EXT_API EXT_MUST_USE ext_status ext_release_cached_memory(void);

/* CPU threads for one call, from 1 to 1024. This is OpenMP's count, and so PyTorch's: whichever
 * library sets it last sets it for both. A count set here holds for every calling thread. */
EXT_API EXT_MUST_USE ext_status ext_set_num_threads(int count);
EXT_API int ext_num_threads(void);

/* EXT_VERSION, as the loaded library has it. */
EXT_API const char *ext_version(void);

/* ---- The tensor ---------------------------------------------------------------------------- */

/* A handle: a place, a dtype, a shape and strides, over storage that handles may share. */
typedef struct ext_tensor ext_tensor;

/* Records a shape and allocates nothing: see ext_tensor_mutable_data. At rank 0, here and below,
 * `shape` may be NULL. */
EXT_API ext_tensor *ext_tensor_new(ext_place place, ext_dtype dtype, int ndim,
                                   const int64_t *shape);

/* An allocated CPU tensor in page-locked memory, which a GPU can copy directly. It needs a
 * GPU. Like borrowed memory, this is never swapped for other memory. */
EXT_API ext_tensor *ext_tensor_new_pinned(ext_dtype dtype, int ndim, const int64_t *shape);

/* The caller's memory, for ext_tensor_wrap. Frozen. */
typedef struct ext_memory {
  void *data;                   /* the first element; may be NULL if there is none */
  const int64_t *strides;       /* NULL means dense and row-major */
  bool read_only;               /* refuse every write */
  void (*deleter)(void *owner); /* may be NULL; called once, on any thread, on failure too */
  void *owner;                  /* the deleter's argument */
} ext_memory;

/* A tensor over the caller's memory, which is never swapped for other memory. */
EXT_API ext_tensor *ext_tensor_wrap(ext_place place, ext_dtype dtype, int ndim,
                                    const int64_t *shape, ext_memory memory);

/* A second handle on the same storage. */
EXT_API ext_tensor *ext_tensor_share(const ext_tensor *tensor);

/* A handle on the same storage that starts `offset` elements after `tensor` does. Strides may be
 * negative or zero. The view must stay within the memory that `tensor` spans. */
EXT_API ext_tensor *ext_tensor_view(const ext_tensor *tensor, int ndim, const int64_t *shape,
                                    const int64_t *strides, int64_t offset);

/* Drops a handle; the storage goes with its last user. NULL is fine. */
EXT_API void ext_tensor_release(ext_tensor *tensor);

EXT_API ext_place ext_tensor_place(const ext_tensor *tensor);
EXT_API ext_dtype ext_tensor_dtype(const ext_tensor *tensor);
EXT_API int ext_tensor_ndim(const ext_tensor *tensor);
EXT_API int64_t ext_tensor_size(const ext_tensor *tensor);
EXT_API const int64_t *ext_tensor_shape(const ext_tensor *tensor);   /* owned by the handle */
EXT_API const int64_t *ext_tensor_strides(const ext_tensor *tensor); /* owned by the handle */
EXT_API bool ext_tensor_is_contiguous(const ext_tensor *tensor);     /* dense and row-major */

/* The cudaStream_t to launch on: this thread's current one for the tensor's GPU, or NULL. */
EXT_API void *ext_tensor_stream(const ext_tensor *tensor);

/* Changes this handle's shape; one dim may be -1. At the same size the values keep their row-major
 * order, or the call fails if the strides can't express that. At another size the handle lets go of
 * its storage, and can't be read until ext_tensor_mutable_data. Borrowed memory refuses that. */
EXT_API EXT_MUST_USE ext_status ext_tensor_reshape(ext_tensor *tensor, int ndim,
                                                   const int64_t *shape);

/* The elements of a contiguous, allocated tensor of dtype `expected`. Not NULL when empty. */
EXT_API const void *ext_tensor_data(const ext_tensor *tensor, ext_dtype expected);

/* The same, for writing. Allocates if there is no storage yet, or if the dtype or place changes;
 * the contents are then undefined, and other handles keep the old storage. It fails on a read-only
 * tensor, and where borrowed memory would have to be swapped. */
EXT_API void *ext_tensor_mutable_data(ext_tensor *tensor, ext_dtype dtype);
EXT_API void *ext_tensor_mutable_data_on(ext_tensor *tensor, ext_dtype dtype, ext_place place);

/* The first element, for code that follows ext_tensor_strides. These never allocate. */
EXT_API const void *ext_tensor_strided_data(const ext_tensor *tensor, ext_dtype expected);
EXT_API void *ext_tensor_mutable_strided_data(ext_tensor *tensor, ext_dtype expected);

/* A contiguous copy on `place`. CPU memory on either side is finished with on return. */
EXT_API ext_tensor *ext_tensor_copy_to(const ext_tensor *tensor, ext_place place);

/* A second handle if the tensor is contiguous, and a contiguous copy if not. */
EXT_API ext_tensor *ext_tensor_contiguous(const ext_tensor *tensor);

/* The values as `dtype`, in new storage. A dense layout, such as channels-last, is kept. */
EXT_API ext_tensor *ext_tensor_cast(const ext_tensor *tensor, ext_dtype dtype);

/* Writes `source` into `target`, which has its shape, and is allocated if need be. Their places,
 * dtypes and strides may differ, and they may overlap. */
EXT_API EXT_MUST_USE ext_status ext_tensor_copy_from(ext_tensor *target, const ext_tensor *source);

/* Sets each element to `value`, cast to the tensor's dtype. Allocates if need be. */
EXT_API EXT_MUST_USE ext_status ext_tensor_fill(ext_tensor *tensor, double value);

/* Prints one line: the dtype, shape, place and first values. */
EXT_API ext_status ext_tensor_print(const ext_tensor *tensor, FILE *file);

/* ---- DLPack -------------------------------------------------------------------------------- */

struct DLManagedTensorVersioned;
struct DLManagedTensor;

/* Takes over `managed` with no copy. Its deleter is called once: after our last work on the memory,
 * or at once on failure. GPU data must be ready on the current stream. */
EXT_API ext_tensor *ext_tensor_from_dlpack(struct DLManagedTensorVersioned *managed);
EXT_API ext_tensor *ext_tensor_from_legacy_dlpack(struct DLManagedTensor *managed);

/* Shares the storage until the caller calls the deleter, from any thread. GPU data is ready on the
 * current stream. The legacy form has no read-only flag, so it refuses a read-only tensor. */
EXT_API struct DLManagedTensorVersioned *ext_tensor_to_dlpack(const ext_tensor *tensor);
EXT_API struct DLManagedTensor *ext_tensor_to_legacy_dlpack(const ext_tensor *tensor);

/* ---- Calling an op by name (ext_tensor/ops.h has typed calls) ------------------------------- */

/* Both live as long as the process: a library is never unloaded. */
typedef struct ext_op ext_op;
typedef struct ext_library ext_library;

/* Loads an op library, and checks its declarations. It takes the place of any earlier library of
 * its name, whose ops keep their old code. A file that was built anew is loaded anew. */
EXT_API const ext_library *ext_library_load(const char *path);
EXT_API const char *ext_library_name(const ext_library *library);
EXT_API const ext_op *ext_library_find(const ext_library *library, const char *name);

/* Finds "library.op" in the latest library of that name, or a built-in op by its name alone. */
EXT_API const ext_op *ext_op_find(const char *name);

typedef enum ext_arg_kind {
  EXT_ARG_TENSOR, /* const ext_tensor *; NULL leaves out an optional input */
  EXT_ARG_INT,    /* int64_t; also a bool or an ext_dtype */
  EXT_ARG_FLOAT,  /* double */
  EXT_ARG_STRING, /* const char *; also a choice or a dtype, by name */
} ext_arg_kind;

/* One argument. Make it with the functions below. Frozen. */
typedef struct ext_arg { /* NOLINT(bugprone-tagged-union-member-count): a list has its own tag */
  const char *name;      /* NULL means the next one in declared order: inputs, then attributes */
  ext_arg_kind kind;
  bool is_list;
  int64_t count; /* of a list */
  union {
    const ext_tensor *tensor;
    int64_t integer;
    double real;
    const char *string;
    const void *list; /* an array of the type that `kind` names */
  } as;
} ext_arg;

static inline ext_arg ext_arg_tensor(const char *name, const ext_tensor *value) {
  ext_arg arg = {name, EXT_ARG_TENSOR, false, 1, {value}};
  return arg;
}
static inline ext_arg ext_arg_int(const char *name, int64_t value) {
  ext_arg arg = {name, EXT_ARG_INT, false, 1, {NULL}};
  arg.as.integer = value;
  return arg;
}
static inline ext_arg ext_arg_float(const char *name, double value) {
  ext_arg arg = {name, EXT_ARG_FLOAT, false, 1, {NULL}};
  arg.as.real = value;
  return arg;
}
static inline ext_arg ext_arg_string(const char *name, const char *value) {
  ext_arg arg = {name, EXT_ARG_STRING, false, 1, {NULL}};
  arg.as.string = value;
  return arg;
}
static inline ext_arg ext_arg_list(const char *name, ext_arg_kind kind, int64_t count,
                                   const void *values) {
  ext_arg arg = {name, kind, true, count, {NULL}};
  arg.as.list = values;
  return arg;
}

/* As an entry of `outputs`, skips an optional output. */
#define EXT_UNWANTED ((ext_tensor *)1)

/* Checks the arguments and runs the op. On the GPU it queues the work, and does not wait for it.
 *
 * `outputs` has one entry for each output, or for each tensor of an output that is a list:
 *  - An entry that is NULL receives a new tensor. It stays NULL on failure.
 *  - An entry that is a tensor is written in place. It must have the result's shape, dtype and
 * place.
 *  - The `saved` outputs come last, and may be left out all together.
 *
 * An input that is declared `mut` is written in place too, despite the const. */
EXT_API EXT_MUST_USE ext_status ext_op_call(const ext_op *op, int arg_count, const ext_arg *args,
                                            int output_count, ext_tensor **outputs);

/* ---- Writing an op ------------------------------------------------------------------------- */

/* One call of an op. It, and all that it gives out, is valid until the kernel returns. */
typedef struct ext_call ext_call;

/* A kernel runs only on checked arguments, with its GPU made current and its outputs allocated.
 * Tensors arrive aligned to their element and, unless declared `strided`, contiguous. A CUDA error
 * that it leaves behind fails the call, and so does a C++ exception. */
typedef ext_status ext_kernel(ext_call *call);

enum {
  /* The inputs broadcast together. Each output has that shape, keeps their layout and may be one of
   * them; or else every output is an `<input>_grad`. A `mut` input must have that shape too. Other
   * rank-0 CPU inputs go with any place. See ext_tensor/pointwise_loop.h. */
  EXT_OP_POINTWISE = 1,
  /* The same call may give other bits on another run. */
  EXT_OP_NONDETERMINISTIC = 2,
  /* The samples along `...` are independent: an output at one index of `...` depends only on the
   * inputs at that index, and on those that have no `...`. The gradient of an input that has no
   * `...`, or is `broadcast`, is a sum over the samples. So a host may run a vmap as one call,
   * or shard the samples. */
  EXT_OP_ROWWISE = 4,
  /* A result also depends on its element's row-major index, as random numbers do. So a host must
   * neither merge the samples of a vmap into one call nor shard them, whatever other flags say. */
  EXT_OP_POSITIONAL = 8,
  /* Together with EXT_OP_ROWWISE, it says that the columns are independent too. The columns lie
   * along the named dim that the tensors end in, which is H in `x: T[..., H], bias: T[H]`. The
   * gradient of an input without that dim is a sum over them. So a host may also shard that dim. */
  EXT_OP_COLUMNWISE = 16,
};

/* The declaration, in the notation of docs/declarations.md. Any field may be left out. It may grow
 * at its end, as each library records its size. */
typedef struct ext_op_def {
  const char *doc;
  const char *inputs;  /* "x: T[..., H], weight: T[H]" */
  const char *attrs;   /* "eps: float = 1e-6" */
  const char *outputs; /* "y: T[..., H]" */
  const char *types;   /* "T: float16 | float32; I: int32 | int64" */
  ext_kernel *cpu;
  ext_kernel *gpu;          /* as EXT_GPU(kernel) */
  ext_kernel *shape;        /* rules that the notation can't say; see ext_tensor/shape.h */
  uint64_t flags;           /* EXT_OP_POINTWISE and the like */
  const char *expressions_; /* those of EXT_POINTWISE, in parentheses, with macros expanded */
} ext_op_def;

/* `EXT_OP(name) = {...};` declares an op and registers it as "<EXT_LIBRARY>.name" when its program
 * or library loads. Within the file, `name_op` is its `const ext_op *`. */
#define EXT_OP(name)                                                                 \
  extern EXT_HIDDEN const ext_op_def name##_op_def;                                  \
  __attribute__((unused)) static const ext_op *name##_op;                            \
  __attribute__((constructor(1000))) static void name##_op_register(void) {          \
    name##_op = ext_op_register(EXT_ABI_VERSION, EXT_LIBRARY, #name, &name##_op_def, \
                                sizeof(ext_op_def), ext_take_cuda_error);            \
    ext_op_lend_unwinder_(name##_op, ext_catch_, ext_throw_);                        \
  }                                                                                  \
  const ext_op_def name##_op_def

/* The library's name, which the build defines. */
#ifndef EXT_LIBRARY
#define EXT_LIBRARY "main"
#endif

/* The kernel where CUDA sources are built (define EXT_WITH_CUDA for the C files), else NULL. */
#if defined(EXT_WITH_CUDA) || defined(__CUDACC__)
#define EXT_GPU(kernel) kernel
#else
#define EXT_GPU(kernel) NULL
#endif

/* Internal. Each library has a CUDA runtime of its own, whose last error only its own code can
 * read. With no .cu file this has no definition, and its address is NULL. */
EXT_HIDDEN __attribute__((weak)) const char *ext_take_cuda_error(void)
#ifdef __CUDACC__
{
  cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? NULL : cudaGetErrorString(error);
}
#else
    ;
#endif

/* Internal. Only C++ can catch an exception, or run destructors on the way out of a kernel. In a
 * library with no C++ these two have no definition, and their addresses are NULL. */
typedef ext_status ext_guarded_(void *context);
EXT_HIDDEN __attribute__((weak)) ext_status ext_catch_(ext_guarded_ *run, void *context);
EXT_HIDDEN __attribute__((weak)) void ext_throw_(void);
EXT_API void ext_op_lend_unwinder_(const ext_op *op, ext_status (*catcher)(ext_guarded_ *, void *),
                                   void (*thrower)(void));

#ifdef __cpp_exceptions
struct ext_failure_ {}; /* whose cause is this thread's latest error */

void ext_throw_(void) { throw ext_failure_{}; }

ext_status ext_catch_(ext_guarded_ *run, void *context) {
  try {
    return run(context);
  } catch (const ext_failure_ &) {
    return ext_last_status();
  } catch (const std::bad_alloc &error) {
    return ext_fail(EXT_OUT_OF_MEMORY, "it ran out of memory: %s", error.what());
  } catch (const std::exception &error) {
    return ext_fail(EXT_RUNTIME_ERROR, "it threw an exception: %s", error.what());
  } catch (...) {
    if (!std::current_exception()) throw; /* this is how pthread_exit ends a thread */
    return ext_fail(EXT_RUNTIME_ERROR, "it threw something that is not a std::exception");
  }
}
#endif

/* Internal: what EXT_OP calls. Its arguments must live as long as the process, and the last may be
 * NULL. A mistake in the declaration is reported on loading, finding or calling the op. */
EXT_API const ext_op *ext_op_register(int abi_version, const char *library, const char *name,
                                      const ext_op_def *def, size_t def_size,
                                      const char *(*take_cuda_error)(void));

/* Arguments, by their declared names. An optional tensor that is absent or unwanted is NULL.
 *
 * A wrong name or kind fails the call, and at once leaves the kernel, or the body of an
 * ext_parallel_for. C++ destructors run. On a thread of the op's own it gives 0 or NULL instead. */
EXT_API const ext_tensor *ext_input(ext_call *call, const char *name);
EXT_API const ext_tensor *const *ext_inputs(ext_call *call, const char *name); /* a list */
EXT_API ext_tensor *ext_output(ext_call *call, const char *name);         /* or a `mut` input */
EXT_API ext_tensor *const *ext_outputs(ext_call *call, const char *name); /* a list of either */
EXT_API int64_t ext_dim(ext_call *call, const char *name);    /* a named dim or list length */
EXT_API ext_dtype ext_type(ext_call *call, const char *name); /* a variable of `.types` */
EXT_API bool ext_attr_bool(ext_call *call, const char *name);
EXT_API int64_t ext_attr_int(ext_call *call, const char *name); /* or a choice's position */
EXT_API double ext_attr_float(ext_call *call, const char *name);
EXT_API const char *ext_attr_string(ext_call *call, const char *name); /* or a choice's name */
EXT_API ext_dtype ext_attr_dtype(ext_call *call, const char *name);

/* Lists, whose lengths ext_dim gives. The first also reads bools, choices and dtypes. */
EXT_API const int64_t *ext_attr_ints(ext_call *call, const char *name);
EXT_API const double *ext_attr_floats(ext_call *call, const char *name);
EXT_API const char *const *ext_attr_strings(ext_call *call, const char *name);

/* Memory on the call's place, aligned to 64 bytes, for the length of the call. Ask on the thread
 * that entered the kernel. NULL, here or from ext_state, fails the call. */
EXT_API void *ext_scratch(ext_call *call, size_t bytes);

/* State that lasts between calls, such as a cuBLAS handle. `make` is called once for each thread
 * and place, and ops that pass the same `make` share its result. To fail, it calls ext_fail and
 * gives NULL. `destroy` may be NULL. It runs when the thread ends, but not when the
 * process does. */
EXT_API void *ext_state(ext_call *call, void *(*make)(ext_call *call),
                        void (*destroy)(void *state));

/* Runs `body` on ranges that cover [0, count) once, on several threads if each can have `grain`
 * items. The ranges depend on the thread count, so results must not depend on them. Returns the
 * failure of the lowest range that had one. */
typedef ext_status ext_range_body(int64_t begin, int64_t end, void *context);
EXT_API EXT_MUST_USE ext_status ext_parallel_for(int64_t count, int64_t grain, ext_range_body *body,
                                                 void *context);

EXT_END_C

#endif
