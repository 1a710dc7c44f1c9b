/* One CPU kernel, compiled for each instruction set and chosen at run time.
 *
 * Define the kernel as `EXT_ISA_NAME(name)`. ext_tensor's builds then compile its file once for
 * each of these, as a build of your own must:
 *
 *   baseline   no flags
 *   avx2       -march=x86-64-v3, on x86-64 only
 *   avx512     -march=x86-64-v4, on x86-64 only
 *
 * In the file with the declaration, `EXT_ISA_KERNEL(name)` then defines the kernel that picks one.
 */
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

#if defined(__AVX512F__)
#define EXT_ISA_NAME(name) name##_avx512
#elif defined(__AVX2__)
#define EXT_ISA_NAME(name) name##_avx2
#else
#define EXT_ISA_NAME(name) name##_baseline
#endif

/* The variants' names, to declare them, and the variant to use. */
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

#define EXT_ISA_KERNEL(name)         \
  ext_kernel EXT_ISA_VARIANTS(name); \
  static ext_status name(ext_call *call) { return EXT_ISA_PICK(name)(call); }

#endif
