/* Runs the ops of formulas.op. Python tests what formulas mean; these few calls take generated code
 * and the row layer through the sanitizers, and to other processors. */
#include <ext_tensor/random.h>

#include "support.h"

static void call(const char *name, int count, const ext_arg *args, int output_count,
                 ext_tensor **outputs) {
  const ext_library *library = ext_library_load(library_path("formulas"));
  ck_assert_msg(library != NULL, "%s", ext_last_error());
  EXPECT_OK(ext_op_call(ext_library_find(library, name), count, args, output_count, outputs));
  for (int i = 0; i < output_count; i++) keep(outputs[i]);
}

static double mean_of(const double *row, int64_t width) {
  double sum = 0;
  for (int64_t c = 0; c < width; c++) sum += row[c];
  return sum / (double)width;
}

/* Rows that share a tile, that end within a vector, and that are longer than a tile. */
static const struct {
  int64_t rows, width;
} sizes[] = {{1, 1}, {700, 3}, {9, 129}, {2, 20001}};

TEST_EACH(a_formula_and_its_gradient_are_right_at_any_width, COUNT(sizes)) {
  const int64_t rows = sizes[_i].rows, width = sizes[_i].width, size = rows * width;
  ext_tensor *x = noise(EXT_FLOAT32, SHAPE(rows, width), -1, 1),
             *weight = noise(EXT_FLOAT32, SHAPE(width), -1, 1);
  const double *xs = values_of(x), *weights = values_of(weight);
  const double mean_weight = mean_of(weights, width);
  double *y = zeroed(size, sizeof *y), *x_grad = zeroed(size, sizeof *x_grad),
         *weight_grad = zeroed(width, sizeof *weight_grad);
  for (int64_t r = 0; r < rows; r++) {
    const double mean = mean_of(xs + r * width, width);
    for (int64_t c = 0, i = r * width; c < width; c++, i++) {
      y[i] = (xs[i] - mean) * weights[c];
      x_grad[i] = weights[c] - mean_weight;
      weight_grad[c] += xs[i] - mean;
    }
  }

  ext_tensor *outputs[2] = {NULL}, *gradients[2] = {NULL};
  call("centre", ARGS(ext_arg_tensor("x", x), ext_arg_tensor("weight", weight)), 2, outputs);
  call("centre_grad",
       ARGS(ext_arg_tensor("x", x), ext_arg_tensor("weight", weight),
            ext_arg_tensor("row_stats", outputs[1]),
            ext_arg_tensor("y_grad", filled(EXT_FLOAT32, SHAPE(rows, width), 1))),
       2, gradients);
  EXPECT(compare_values(outputs[0], size, y, tolerance_of(EXT_FLOAT32)));
  EXPECT(compare_values(gradients[0], size, x_grad, tolerance_of(EXT_FLOAT32)));
  EXPECT(compare_values(gradients[1], width, weight_grad, tolerance_of(EXT_FLOAT32)));
}

TEST(an_index_in_a_branch_that_is_not_taken_reads_nothing) {
  ext_tensor *logits = from_values(EXT_FLOAT32, SHAPE(2, 3), REALS(900, -INFINITY, 900, 1, 2, 3));
  ext_arg target = ext_arg_tensor("target", VECTOR(EXT_INT64, 2, -1e12));
  ext_tensor *loss = NULL;
  call("log_loss", ARGS(ext_arg_tensor("logits", logits), target), 1, &loss);
  EXPECT(compare_values(loss, 2, REALS(log(2), 0), tolerance_of(EXT_FLOAT32)));
}

TEST(uniform_follows_the_row_major_index_of_a_transposed_tensor) {
  enum { ROWS = 7, COLUMNS = 19, SIZE = ROWS * COLUMNS, SEED = 5 };
  ext_tensor *x = transposed(filled(EXT_FLOAT32, SHAPE(COLUMNS, ROWS), 0)), *y = NULL;
  ext_arg seed = ext_arg_tensor("seed", filled(EXT_INT64, 0, NULL, SEED));
  call("jitter", ARGS(ext_arg_tensor("x", x), seed), 1, &y);
  double wanted[SIZE];
  for (int i = 0; i < SIZE; i++) wanted[i] = ext_uniform(SEED, (uint64_t)i, 0);
  EXPECT(compare_values(y, SIZE, wanted, 0));
}
