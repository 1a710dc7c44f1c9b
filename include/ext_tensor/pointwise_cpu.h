/* Macros that turn an expression into a "body": the vector loop that ext_pointwise_cpu runs (see
 * pointwise_loop.h). For C files only.
 *
 *   EXT_POINTWISE_BODY2(multiply, double, double, double, x * y)
 *   ...
 *   return ext_pointwise_cpu(call, (ext_pointwise_bodies){.computing = multiply}, NULL);
 *
 * In an expression, the op's inputs are always called `x`, `y` and `z`, in declared order, and
 * `context` is the pointer that the kernel passed. */
#ifndef EXT_TENSOR_POINTWISE_CPU_H
#define EXT_TENSOR_POINTWISE_CPU_H

#include <ext_tensor/pointwise_loop.h>
#include <ext_tensor/simd.h>

/* Defines the body `name`, for two inputs. The types are computing types, so `float` also serves
 * 16-bit floats. */
#define EXT_POINTWISE_BODY2(name, out_type, x_type, y_type, expression)                           \
  static ext_status name(int64_t groups, void *out, const void *const *in, const void *context) { \
    const x_type *xs = in[0];                                                                     \
    const y_type *ys = in[1];                                                                     \
    (void)context;                                                                                \
    _Pragma("omp simd") for (int64_t i = 0; i < groups * EXT_POINTWISE_LANES; i++) {              \
      x_type x = xs[i];                                                                           \
      y_type y = ys[i];                                                                           \
      ((out_type *)out)[i] = (expression);                                                        \
    }                                                                                             \
    return EXT_OK;                                                                                \
  }

/* The same with a third input, `z`. In a gradient, that is usually the result's gradient. */
#define EXT_POINTWISE_BODY3(name, out_type, x_type, y_type, z_type, expression)                   \
  static ext_status name(int64_t groups, void *out, const void *const *in, const void *context) { \
    const x_type *xs = in[0];                                                                     \
    const y_type *ys = in[1];                                                                     \
    const z_type *zs = in[2];                                                                     \
    (void)context;                                                                                \
    _Pragma("omp simd") for (int64_t i = 0; i < groups * EXT_POINTWISE_LANES; i++) {              \
      __attribute__((unused)) x_type x = xs[i];                                                   \
      __attribute__((unused)) y_type y = ys[i];                                                   \
      z_type z = zs[i];                                                                           \
      ((out_type *)out)[i] = (expression);                                                        \
    }                                                                                             \
    return EXT_OK;                                                                                \
  }

typedef ext_f32v ext_vector_function2_(ext_f32v x, ext_f32v y, const void *context);

/* Applies `f` to arrays of `dtype`. 16-bit floats are widened and narrowed in registers. */
EXT_INLINE ext_status ext_pointwise_apply2_(ext_vector_function2_ *f, ext_dtype dtype,
                                            int64_t groups, void *out, const void *const *in,
                                            const void *context) {
  const int lanes = EXT_F32_LANES;
  const int64_t group_bytes = (int64_t)EXT_POINTWISE_LANES * (dtype == EXT_FLOAT32 ? 4 : 2);
  const char *xs = (const char *)in[0], *ys = (const char *)in[1];
  for (char *to = (char *)out; groups > 0;
       groups--, to += group_bytes, xs += group_bytes, ys += group_bytes) {
    if (dtype != EXT_BFLOAT16) {
#pragma GCC unroll 8
      for (int64_t i = 0; i < EXT_POINTWISE_LANES; i += lanes) {
        ext_f32v_store(
            to, dtype, i, lanes,
            f(ext_f32v_load(xs, dtype, i, lanes), ext_f32v_load(ys, dtype, i, lanes), context));
      }
      continue;
    }
    /* A bfloat16 is the top 16 bits of a float. So each 32-bit lane is loaded with a pair of them,
     * which a shift and a mask take apart, with no shuffle. */
#pragma GCC unroll 4
    for (int64_t i = 0; i < EXT_POINTWISE_LANES / 2; i += lanes) {
      ext_u32v x = (ext_u32v)ext_f32v_load(xs, EXT_FLOAT32, i, lanes),
               y = (ext_u32v)ext_f32v_load(ys, EXT_FLOAT32, i, lanes);
      ext_u32v low = ext_f32v_round_to_top_(f((ext_f32v)(x << 16), (ext_f32v)(y << 16), context));
      ext_u32v high = ext_f32v_round_to_top_(
          f((ext_f32v)(x & 0xffff0000), (ext_f32v)(y & 0xffff0000), context));
      ext_f32v_store(to, EXT_FLOAT32, i, lanes, (ext_f32v)(low >> 16 | (high & 0xffff0000)));
    }
  }
  return EXT_OK;
}

#define EXT_POINTWISE_APPLY2_(name, suffix, dtype)                                    \
  static ext_status name##_##suffix(int64_t groups, void *out, const void *const *in, \
                                    const void *context) {                            \
    return ext_pointwise_apply2_(name##_vector, dtype, groups, out, in, context);     \
  }

/* Defines three bodies from an expression of two floats: for float32, float16 and bfloat16. On
 * 16-bit floats they are quicker than EXT_POINTWISE_BODY2's, since they convert as they go. */
#define EXT_POINTWISE_FLOATS2(name, expression)                                      \
  EXT_INLINE ext_f32v name##_vector(ext_f32v xv, ext_f32v yv, const void *context) { \
    float xs[EXT_F32_LANES], ys[EXT_F32_LANES], results[EXT_F32_LANES];              \
    memcpy(xs, &xv, sizeof xv);                                                      \
    memcpy(ys, &yv, sizeof yv);                                                      \
    (void)context;                                                                   \
    _Pragma("omp simd") for (int i = 0; i < EXT_F32_LANES; i++) {                    \
      float x = xs[i], y = ys[i];                                                    \
      results[i] = (expression);                                                     \
    }                                                                                \
    return ext_f32v_load(results, EXT_FLOAT32, 0, EXT_F32_LANES);                    \
  }                                                                                  \
  EXT_POINTWISE_APPLY2_(name, float32, EXT_FLOAT32)                                  \
  EXT_POINTWISE_APPLY2_(name, float16, EXT_FLOAT16)                                  \
  EXT_POINTWISE_APPLY2_(name, bfloat16, EXT_BFLOAT16)

/* The initializer of an ext_pointwise_bodies, with the three that EXT_POINTWISE_FLOATS2 defined. */
#define EXT_POINTWISE_FLOAT_BODIES(name) {name##_float32, name##_float16, name##_bfloat16}

#endif
