/* A C function for each built-in op, so that a caller need not build an argument list for
 * ext_op_call. docs/ops.md says what each op computes.
 *
 * Each comes in two forms:
 *
 *   ext_f(...)             returns a new tensor, which the caller releases, or NULL on failure
 *   ext_f_into(out, ...)   writes into `out`, which must have the result's shape, dtype and place
 *
 * After a failure, ext_last_error says why. Inputs are only read, and strings may be in any letter
 * case. To cast a tensor, use ext_tensor_cast or ext_tensor_copy_from. */
#ifndef EXT_TENSOR_OPS_H
#define EXT_TENSOR_OPS_H

#include <ext_tensor.h>

EXT_BEGIN_C

/* x + y, x - y and so on, with broadcasting. An `axis` of -1 broadcasts as NumPy does. Any other
 * `axis` is the dim of the operand of higher rank with which the other's first dim lines up: x of
 * shape [2, 3, 4] and y of shape [3] take an `axis` of 1. */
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

/* fn(x * x_scale, y * y_scale) / out_scale, as int8. `fn` is "add", "sub" and so on, and `axis` is
 * as above. */
EXT_API ext_tensor *ext_quantized_elementwise(const ext_tensor *x, const ext_tensor *y,
                                              const char *fn, double x_scale, double y_scale,
                                              double out_scale, int axis);
EXT_API EXT_MUST_USE ext_status ext_quantized_elementwise_into(ext_tensor *out, const ext_tensor *x,
                                                               const ext_tensor *y, const char *fn,
                                                               double x_scale, double y_scale,
                                                               double out_scale, int axis);

/* x where it is positive, and alpha * x elsewhere. `mode` says what shares one alpha: "all", a
 * "channel" or an "element". `data_format` says where the channels are: "NCHW" or "NHWC". */
EXT_API ext_tensor *ext_prelu(const ext_tensor *x, const ext_tensor *alpha, const char *mode,
                              const char *data_format);
EXT_API EXT_MUST_USE ext_status ext_prelu_into(ext_tensor *out, const ext_tensor *x,
                                               const ext_tensor *alpha, const char *mode,
                                               const char *data_format);

/* Reduces rows offsets[i] up to offsets[i + 1] of x to row i of the result. An empty sequence gives
 * `pad_value`. `pool_type` is "sum", "average" (or "mean"), "sqrt", "max", "min", "first" or
 * "last". */
EXT_API ext_tensor *ext_sequence_pool(const ext_tensor *x, const ext_tensor *offsets,
                                      const char *pool_type, double pad_value);
EXT_API EXT_MUST_USE ext_status ext_sequence_pool_into(ext_tensor *out, const ext_tensor *x,
                                                       const ext_tensor *offsets,
                                                       const char *pool_type, double pad_value);

/* Pools each of `xs` with its own offsets and pool type, and puts the results side by side. Each
 * array has `count` entries. */
EXT_API ext_tensor *ext_sequence_pool_concat(int count, ext_tensor *const *xs,
                                             ext_tensor *const *offsets,
                                             const char *const *pool_types, double pad_value);
EXT_API EXT_MUST_USE ext_status ext_sequence_pool_concat_into(ext_tensor *out, int count,
                                                              ext_tensor *const *xs,
                                                              ext_tensor *const *offsets,
                                                              const char *const *pool_types,
                                                              double pad_value);

/* The same on rows that are looked up in tables. There are `count` slots, each with its own ids,
 * offsets, weights and pool type, and `table_count` tables. `table_of` gives each slot's table; if
 * it is NULL, slot i uses table i. `weights` may be NULL too. */
EXT_API ext_tensor *ext_embedding_pool(int count, ext_tensor *const *ids,
                                       ext_tensor *const *offsets, int table_count,
                                       ext_tensor *const *tables, ext_tensor *const *weights,
                                       const char *const *pool_types, const int64_t *table_of,
                                       double pad_value);
EXT_API EXT_MUST_USE ext_status ext_embedding_pool_into(
    ext_tensor *out, int count, ext_tensor *const *ids, ext_tensor *const *offsets, int table_count,
    ext_tensor *const *tables, ext_tensor *const *weights, const char *const *pool_types,
    const int64_t *table_of, double pad_value);

/* For each token, adds up the rows that its `ids` look up in `tables`, and applies a layer norm
 * with `scale` and `bias`. Both arrays have `count` entries. */
EXT_API ext_tensor *ext_emb_layernorm(int count, ext_tensor *const *ids, ext_tensor *const *tables,
                                      const ext_tensor *scale, const ext_tensor *bias, double eps);
EXT_API EXT_MUST_USE ext_status ext_emb_layernorm_into(ext_tensor *out, int count,
                                                       ext_tensor *const *ids,
                                                       ext_tensor *const *tables,
                                                       const ext_tensor *scale,
                                                       const ext_tensor *bias, double eps);

EXT_END_C

#endif
