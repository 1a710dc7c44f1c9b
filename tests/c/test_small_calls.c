/* A call on small dense tensors of one shape takes a fast path, which must give the same results
 * and refusals as the general one. */
#include <ext_tensor/pointwise_loop.h>
#include <ext_tensor/shape.h>

#include "support.h"

static const ext_dtype dtypes[] = {EXT_INT8, EXT_BFLOAT16, EXT_INT32, EXT_FLOAT64, EXT_COMPLEX128};

static ext_tensor *part(const ext_tensor *whole, int64_t start, int64_t length, int64_t step) {
  return keep(ext_tensor_view(whole, SHAPE(length), INTS(step), start));
}

/* An integer division fails on a zero, so it shows padding that is not an element too. */
TEST_EACH(dense_arrays_of_any_length_give_what_strided_ones_do, COUNT(dtypes)) {
  const int64_t lengths[] = {1, 63, 64, 65, 200, 4096, 4097};
  for (int i = 0; i < COUNT(lengths); i++) {
    int64_t length = lengths[i];
    ext_tensor *x = part(noise(dtypes[_i], SHAPE(2 * length), 20, 100), 0, length, 2),
               *y = part(noise(dtypes[_i], SHAPE(2 * length), 1, 9), 0, length, 2);
    ext_tensor *room = filled(dtypes[_i], SHAPE(length + 1), 7), *out = part(room, 0, length, 1);
    EXPECT_OK(ext_elementwise_div_into(out, keep(ext_tensor_contiguous(x)),
                                       keep(ext_tensor_contiguous(y)), -1));
    EXPECT(compare_bytes(out, bytes_of(keep(ext_elementwise_div(x, y, -1)))));
    EXPECT_VALUES(part(room, length, 1, 1), 7);
  }
}

TEST(out_may_touch_or_be_a_like_input_but_not_overlap_it) {
  ext_tensor *whole = counting(EXT_FLOAT32, SHAPE(9)), *y = part(whole, 3, 3, 1);
  ext_tensor *x = filled(EXT_FLOAT32, SHAPE(3), 10);
  for (int64_t start = 0; start <= 6; start++) {
    ext_tensor *out = part(whole, start, 3, 1);
    if (start % 3 == 0) {
      EXPECT_OK(ext_elementwise_add_into(out, x, y, -1));
    } else {
      EXPECT_ERROR(ext_elementwise_add_into(out, x, y, -1), EXT_INVALID_ARGUMENT, "overlaps y");
    }
  }
  EXPECT_VALUES(whole, 13, 14, 15, 13, 14, 15, 23, 24, 25);
}

static ext_status scaled_product(int64_t groups, void *out, const void *const *in,
                                 const void *factor) {
  const float *x = in[0], *y = in[1];
  for (int64_t i = 0; i < groups * EXT_POINTWISE_LANES; i++)
    ((float *)out)[i] = *(const float *)factor * x[i] * y[i];
  return EXT_OK;
}

static ext_status stand_x_up(ext_call *call) {
  ext_extent column[] = {ext_extent_at(call, ext_input(call, "x"), 0), ext_extent_of(1)};
  return ext_reshape_input(call, "x", 2, column);
}

static ext_status outer_cpu(ext_call *call) {
  float factor = (float)ext_dim(call, "factor");
  return ext_pointwise_cpu(call, (ext_pointwise_bodies){.computing = scaled_product}, &factor);
}

EXT_OP(outer) = {
    .inputs = "x: T[*], y: T[*]",
    .attrs = "factor: int = 1",
    .outputs = "z: T[*]",
    .types = "T: float32",
    .cpu = outer_cpu,
    .shape = stand_x_up,
    .flags = EXT_OP_POINTWISE,
};

CPU_TEST(a_shape_rule_may_make_like_inputs_unlike) {
  ext_arg x = ext_arg_tensor(NULL, VECTOR(EXT_FLOAT32, 1, 2));
  ext_tensor *z = filled(EXT_FLOAT32, SHAPE(2), 0);
  EXPECT_ERROR(ext_op_call(outer_op, ARGS(x, x), 1, &z), EXT_INVALID_ARGUMENT, "[2, 2]");
  z = filled(EXT_FLOAT32, SHAPE(2, 2), 0);
  EXPECT_OK(ext_op_call(outer_op, ARGS(x, x, ext_arg_int("factor", 3)), 1, &z));
  EXPECT_VALUES(z, 3, 6, 6, 12);
}

CPU_TEST(like_inputs_are_still_held_to_the_declaration) {
  ext_arg x = ext_arg_tensor(NULL, VECTOR(EXT_FLOAT32, 1)),
          wide = ext_arg_tensor(NULL, VECTOR(EXT_FLOAT64, 1));
  ext_tensor *z = NULL;
  EXPECT_ERROR(ext_op_call(outer_op, ARGS(wide, wide), 1, &z), EXT_WRONG_TYPE, "x is float64");
  EXPECT_ERROR(ext_op_call(outer_op, ARGS(x, x, ext_arg_tensor("y", x.as.tensor)), 1, &z),
               EXT_WRONG_TYPE, "y is given twice");
}
