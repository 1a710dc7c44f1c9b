/* Compiles one CPU kernel for each instruction set (ISA), and chooses among them at run time.
 *
 *   my_op_cpu.c:  ext_status EXT_ISA_NAME(my_op_cpu)(ext_call *call) { ... }
 *   my_op.c:      EXT_ISA_KERNEL(my_op_cpu)
 *                 EXT_OP(my_op) = {..., .cpu = my_op_cpu};
 *
 * ext_tensor's builds compile the kernel's file once for each of these, as a build of your own
 * must:
 *
 *   baseline   no flags
 *   avx2       -march=x86-64-v3, on x86-64 only
 *   avx512     -march=x86-64-v4, on x86-64 only */
#ifndef EXT_TENSOR_ISA_H
#define EXT_TENSOR_ISA_H

#include <ext_tensor.h>

EXT_BEGIN_C

/* Each includes those before it, and so will any that is added. */
typedef enum ext_isa { EXT_ISA_BASELINE, EXT_ISA_AVX2, EXT_ISA_AVX512 } ext_isa;

/* The best that this CPU has, or the one that the environment variable EXT_TENSOR_ISA names. */
EXT_API ext_isa ext_cpu_isa(void);
EXT_API const char *ext_isa_name(ext_isa isa); /* "avx2", or "invalid"; never NULL */

EXT_END_C

/* `name` with a suffix for the instruction set that this file is being compiled for. */
#if defined(__AVX512F__)
#define EXT_ISA_NAME(name) name##_avx512
#elif defined(__AVX2__)
#define EXT_ISA_NAME(name) name##_avx2
#else
#define EXT_ISA_NAME(name) name##_baseline
#endif

/* EXT_ISA_VARIANTS lists the names of all of a function's variants, to declare them. EXT_ISA_PICK
 * is the variant for this CPU. */
#ifdef __x86_64__
#define EXT_ISA_VARIANTS(name) name##_baseline, name##_avx2, name##_avx512
#define EXT_ISA_PICK(name)                         \
  (ext_cpu_isa() >= EXT_ISA_AVX512 ? name##_avx512 \
   : ext_cpu_isa() == EXT_ISA_AVX2 ? name##_avx2   \
                                   : name##_baseline)
#else
#define EXT_ISA_VARIANTS(name) name##_baseline
#define EXT_ISA_PICK(name) name##_baseline
#endif

/* Declares a kernel's variants, and defines the kernel `name`, which calls the right one. */
#define EXT_ISA_KERNEL(name)         \
  ext_kernel EXT_ISA_VARIANTS(name); \
  static ext_status name(ext_call *call) { return EXT_ISA_PICK(name)(call); }

#endif
