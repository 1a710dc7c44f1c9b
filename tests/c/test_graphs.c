/* Calls captured in a CUDA graph. */
#include "bound_support.h"
#include "gpu_support.h"

/* A test that fails within a capture must not leave it open for the next. */
static void abandon_capture(void *stream) {
  enum cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = NULL;
  cudaStreamIsCapturing(stream, &status);
  if (status != cudaStreamCaptureStatusNone) cudaStreamEndCapture(stream, &graph);
  if (graph) cudaGraphDestroy(graph);
}

static void begin_capture(cudaStream_t stream) {
  defer(abandon_capture, stream);
  EXPECT_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
}

static void destroy_graph(void *graph) { EXPECT_CUDA(cudaGraphExecDestroy(graph)); }

static cudaGraphExec_t end_capture(cudaStream_t stream) {
  cudaGraph_t graph = NULL;
  cudaGraphExec_t runnable = NULL;
  EXPECT_CUDA(cudaStreamEndCapture(stream, &graph));
  EXPECT_CUDA(cudaGraphInstantiateWithFlags(&runnable, graph, 0));
  EXPECT_CUDA(cudaGraphDestroy(graph));
  return defer(destroy_graph, runnable);
}

GPU_TEST(a_replay_reads_new_inputs_through_results_made_in_the_graph) {
  cudaStream_t stream = use_stream(new_stream());
  ext_tensor *x = VECTOR(EXT_FLOAT32, 0, 0), *weight = VECTOR(EXT_FLOAT32, -2, 3),
             *alpha = VECTOR(EXT_FLOAT32, 0.5);
  ext_tensor *out = VECTOR(EXT_INT32, 0, 0);
  begin_capture(stream);
  ext_tensor *product = ext_elementwise_mul(x, weight, -1),
             *bent = ext_prelu(product, alpha, "all", "NCHW");
  EXPECT_OK(ext_tensor_copy_from(out, bent));
  ext_tensor_release(product);
  ext_tensor_release(bent);
  cudaGraphExec_t graph = end_capture(stream);

  for (int value = 1; value <= 3; value++) {
    EXPECT_OK(ext_tensor_fill(x, value));
    EXPECT_CUDA(cudaGraphLaunch(graph, stream));
    EXPECT_VALUES(out, -value, 3 * value);
  }
}

GPU_TEST(pooling_that_needs_scratch_replays_with_new_offsets) {
  enum { ROWS = 60000, WIDTH = 32 };
  cudaStream_t stream = use_stream(new_stream());
  ext_tensor *x = filled(EXT_FLOAT32, SHAPE(ROWS, WIDTH), 1),
             *offsets = VECTOR(EXT_INT32, 0, 0, ROWS);
  ext_tensor *single = filled(EXT_FLOAT32, SHAPE(2, WIDTH), 0),
             *joined = filled(EXT_FLOAT32, SHAPE(2, WIDTH + WIDTH), 0);
  begin_capture(stream);
  EXPECT_OK(ext_sequence_pool_into(single, x, offsets, "sum", 0));
  EXPECT_OK(ext_sequence_pool_concat_into(joined, 2, TENSORS(x, x), TENSORS(offsets, offsets),
                                          STRINGS("sum", "sum"), 0));
  cudaGraphExec_t graph = end_capture(stream);

  for (int split = 3; split < ROWS; split += 19000) {
    EXPECT_OK(ext_tensor_copy_from(offsets, VECTOR(EXT_INT32, 0, split, ROWS)));
    EXPECT_CUDA(cudaGraphLaunch(graph, stream));
    ext_tensor *lengths = VECTOR(EXT_FLOAT32, split, ROWS - split);
    ext_tensor *narrow = keep(ext_tensor_view(lengths, SHAPE(2, WIDTH), INTS(1, 0), 0));
    ext_tensor *wide = keep(ext_tensor_view(lengths, SHAPE(2, WIDTH + WIDTH), INTS(1, 0), 0));
    EXPECT_SAME(single, narrow);
    EXPECT_SAME(joined, wide);
  }
}

GPU_TEST(each_replay_reports_its_own_bad_id) {
  cudaStream_t stream = use_stream(new_stream());
  ext_tensor *ids = VECTOR(EXT_INT32, 0),
             *table = from_values(EXT_FLOAT32, SHAPE(1, 2), REALS(0, 2));
  ext_tensor *ones = VECTOR(EXT_FLOAT32, 1, 1), *out = filled(EXT_FLOAT32, SHAPE(1, 2), 0);
  begin_capture(stream);
  EXPECT_OK(ext_emb_layernorm_into(out, 1, &ids, &table, ones, ones, 0));
  cudaGraphExec_t graph = end_capture(stream);

  for (int round = 0; round < 2; round++) {
    EXPECT_OK(ext_tensor_fill(ids, 4));
    EXPECT_CUDA(cudaGraphLaunch(graph, stream));
    EXPECT_ERROR(ext_synchronize(), EXT_OUT_OF_RANGE, "emb_layernorm: ids[0] holds 4");
    EXPECT_OK(ext_tensor_fill(ids, 0));
    EXPECT_CUDA(cudaGraphLaunch(graph, stream));
    EXPECT(compare_values(out, 2, REALS(0, 2), 1e-6));
  }
}

GPU_TEST(a_copy_to_the_cpu_is_refused_and_does_not_spoil_the_capture) {
  cudaStream_t stream = use_stream(new_stream());
  ext_tensor *x = VECTOR(EXT_FLOAT32, 1, 2);
  begin_capture(stream);
  EXPECT_NULL(ext_tensor_copy_to(x, ext_cpu()), EXT_RUNTIME_ERROR, "can't capture");
  EXPECT_OK(ext_elementwise_add_into(x, x, x, -1));
  cudaGraphExec_t graph = end_capture(stream);
  EXPECT_CUDA(cudaGraphLaunch(graph, stream));
  EXPECT_VALUES(x, 2, 4);
}

GPU_TEST(what_is_released_during_a_capture_is_freed_after_it) {
  cudaStream_t stream = use_stream(new_stream());
  static int deleted;
  deleted = 0;
  ext_tensor *x = VECTOR(EXT_FLOAT32, 1, 2), *older = ext_tensor_copy_to(x, here);
  ext_memory memory = {
      .data = ext_tensor_mutable_data(x, EXT_FLOAT32), .deleter = count_call, .owner = &deleted};
  ext_tensor *imported = ext_tensor_wrap(here, EXT_FLOAT32, SHAPE(2), memory);
  begin_capture(stream);
  ext_tensor_release(older);
  ext_tensor_release(imported);
  EXPECT_OK(ext_elementwise_add_into(x, x, x, -1));
  ck_assert_int_eq(deleted, 0);
  cudaGraphExec_t graph = end_capture(stream);

  EXPECT_CUDA(cudaGraphLaunch(graph, stream));
  EXPECT_CUDA(cudaGraphLaunch(graph, stream));
  EXPECT_OK(ext_synchronize());
  ck_assert_int_eq(deleted, 1);
  EXPECT_VALUES(x, 4, 8);
}

GPU_TEST(a_graph_keeps_the_memory_that_it_uses_for_as_long_as_it_lives) {
  cudaStream_t stream = use_stream(new_stream());
  static int deleted;
  deleted = 0;
  ext_tensor *theirs = VECTOR(EXT_FLOAT32, 1, 2), *out = VECTOR(EXT_FLOAT32, 0, 0);
  ext_memory memory = {.data = ext_tensor_mutable_data(theirs, EXT_FLOAT32),
                       .deleter = count_call,
                       .owner = &deleted};
  ext_tensor *imported = ext_tensor_wrap(here, EXT_FLOAT32, SHAPE(2), memory);
  cudaGraph_t graph = NULL;
  begin_capture(stream);
  EXPECT_OK(ext_elementwise_add_into(out, imported, imported, -1));
  EXPECT_CUDA(cudaStreamEndCapture(stream, &graph));
  ext_tensor_release(imported);
  EXPECT_OK(ext_synchronize());
  ck_assert_int_eq(deleted, 0);

  EXPECT_CUDA(cudaGraphDestroy(graph));
  await_count(&deleted);
  ck_assert_int_eq(deleted, 1);
}

GPU_TEST(a_graph_holds_a_bound_call_but_not_the_move_of_its_weights) {
  cudaStream_t stream = use_stream(new_stream());
  ext_tensor *weight = keep(ext_tensor_copy_to(VECTOR(EXT_FLOAT32, 2, 3), ext_cpu()));
  ext_bound *away =
      keep_bound(ext_bind(ext_op_find("elementwise_mul"), ARGS(ext_arg_tensor("y", weight))));
  ext_bound *resident = keep_bound(ext_bound_to(away, here));
  ext_tensor *x = VECTOR(EXT_FLOAT32, 1, 1);
  begin_capture(stream);
  EXPECT_ERROR(ext_bound_call(away, ARGS(ext_arg_tensor("x", x)), 1, &x), EXT_RUNTIME_ERROR,
               "during a graph capture");
  EXPECT_OK(ext_bound_call(resident, ARGS(ext_arg_tensor("x", x)), 1, &x));
  cudaGraphExec_t graph = end_capture(stream);
  for (int i = 0; i < 2; i++) EXPECT_CUDA(cudaGraphLaunch(graph, stream));
  EXPECT_VALUES(x, 4, 9);
}
