/* Typed calls to the built-in ops. docs/ops.md says what each computes.
 *
 * `ext_f(...)` returns a new tensor, or NULL on failure. `ext_f_into(out, ...)` writes into `out`,
 * which has the result's shape, dtype and place. Strings are read in any letter case. For casts,
 * see ext_tensor_cast and ext_tensor_copy_from.
 */
#ifndef EXT_TENSOR_OPS_H
#define EXT_TENSOR_OPS_H

#include <ext_tensor.h>

EXT_BEGIN_C

/* An `axis` of -1 broadcasts as NumPy does. Any other is the dim of the operand of higher rank at
 * which the operand of lower rank starts. */
EXT_API ext_tensor *ext_elementwise_add(const ext_tensor *x, const ext_tensor *y, int axis);
EXT_API ext_tensor *ext_elementwise_sub(const ext_tensor *x, const ext_tensor *y, int axis);
EXT_API ext_tensor *ext_elementwise_mul(const ext_tensor *x, const ext_tensor *y, int axis);
EXT_API ext_tensor *ext_elementwise_div(const ext_tensor *x, const ext_tensor *y, int axis);
EXT_API ext_tensor *ext_elementwise_min(const ext_tensor *x, const ext_tensor *y, int axis);
EXT_API ext_tensor *ext_elementwise_max(const ext_tensor *x, const ext_tensor *y, int axis);
EXT_API ext_tensor *ext_elementwise_pow(const ext_tensor *x, const ext_tensor *y, int axis);

EXT_API EXT_MUST_USE ext_status ext_elementwise_add_into(ext_tensor *out, const ext_tensor *x,
                                                         const ext_tensor *y, int axis);
EXT_API EXT_MUST_USE ext_status ext_elementwise_sub_into(ext_tensor *out, const ext_tensor *x,
                                                         const ext_tensor *y, int axis);
EXT_API EXT_MUST_USE ext_status ext_elementwise_mul_into(ext_tensor *out, const ext_tensor *x,
                                                         const ext_tensor *y, int axis);
EXT_API EXT_MUST_USE ext_status ext_elementwise_div_into(ext_tensor *out, const ext_tensor *x,
                                                         const ext_tensor *y, int axis);
EXT_API EXT_MUST_USE ext_status ext_elementwise_min_into(ext_tensor *out, const ext_tensor *x,
                                                         const ext_tensor *y, int axis);
EXT_API EXT_MUST_USE ext_status ext_elementwise_max_into(ext_tensor *out, const ext_tensor *x,
                                                         const ext_tensor *y, int axis);
EXT_API EXT_MUST_USE ext_status ext_elementwise_pow_into(ext_tensor *out, const ext_tensor *x,
                                                         const ext_tensor *y, int axis);

/* fn(x * x_scale, y * y_scale) / out_scale, as int8. `fn` is "add", "sub" and so on. */
EXT_API ext_tensor *ext_quantized_elementwise(const ext_tensor *x, const ext_tensor *y,
                                              const char *fn, double x_scale, double y_scale,
                                              double out_scale, int axis);
EXT_API EXT_MUST_USE ext_status ext_quantized_elementwise_into(ext_tensor *out, const ext_tensor *x,
                                                               const ext_tensor *y, const char *fn,
                                                               double x_scale, double y_scale,
                                                               double out_scale, int axis);

/* `mode` is "all", "channel" or "element". `data_format` is "NCHW" or "NHWC". */
EXT_API ext_tensor *ext_prelu(const ext_tensor *x, const ext_tensor *alpha, const char *mode,
                              const char *data_format);
EXT_API EXT_MUST_USE ext_status ext_prelu_into(ext_tensor *out, const ext_tensor *x,
                                               const ext_tensor *alpha, const char *mode,
                                               const char *data_format);

/* `pool_type` is "sum", "average" (or "mean"), "sqrt", "max", "min", "first" or "last". */
EXT_API ext_tensor *ext_sequence_pool(const ext_tensor *x, const ext_tensor *offsets,
                                      const char *pool_type, double pad_value);
EXT_API EXT_MUST_USE ext_status ext_sequence_pool_into(ext_tensor *out, const ext_tensor *x,
                                                       const ext_tensor *offsets,
                                                       const char *pool_type, double pad_value);

/* Each array has `count` entries. The tensors are only read. */
EXT_API ext_tensor *ext_sequence_pool_concat(int count, ext_tensor *const *xs,
                                             ext_tensor *const *offsets,
                                             const char *const *pool_types, double pad_value);
EXT_API EXT_MUST_USE ext_status ext_sequence_pool_concat_into(ext_tensor *out, int count,
                                                              ext_tensor *const *xs,
                                                              ext_tensor *const *offsets,
                                                              const char *const *pool_types,
                                                              double pad_value);

/* `tables` has `table_count` entries, and each other array has `count`, one for each slot.
 * `weights` may be NULL. So may `table_of`, which then gives each slot its own table. The tensors
 * are only read. */
EXT_API ext_tensor *ext_embedding_pool(int count, ext_tensor *const *ids,
                                       ext_tensor *const *offsets, int table_count,
                                       ext_tensor *const *tables, ext_tensor *const *weights,
                                       const char *const *pool_types, const int64_t *table_of,
                                       double pad_value);
EXT_API EXT_MUST_USE ext_status ext_embedding_pool_into(
    ext_tensor *out, int count, ext_tensor *const *ids, ext_tensor *const *offsets, int table_count,
    ext_tensor *const *tables, ext_tensor *const *weights, const char *const *pool_types,
    const int64_t *table_of, double pad_value);

/* `ids` and `tables` have `count` entries each. The tensors are only read. */
EXT_API ext_tensor *ext_emb_layernorm(int count, ext_tensor *const *ids, ext_tensor *const *tables,
                                      const ext_tensor *scale, const ext_tensor *bias, double eps);
EXT_API EXT_MUST_USE ext_status ext_emb_layernorm_into(ext_tensor *out, int count,
                                                       ext_tensor *const *ids,
                                                       ext_tensor *const *tables,
                                                       const ext_tensor *scale,
                                                       const ext_tensor *bias, double eps);

EXT_END_C

#endif
