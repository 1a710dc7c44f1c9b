/* A tour of the tensor: write it, move it, reshape it, view it, cast it and hand it on. */
#include "example.h"

int main(void) {
  /* A new tensor is only a shape. It gets memory when you ask to write. */
  ext_tensor *on_cpu = ext_tensor_new(ext_cpu(), EXT_FLOAT32, SHAPE(6));
  float *data = ext_tensor_mutable_data(on_cpu, EXT_FLOAT32);
  require(data != NULL);
  for (int i = 0; i < 6; i++) data[i] = 40.5F * (float)i;
  show_and_check("written", on_cpu, VALUES(0, 40.5, 81, 121.5, 162, 202.5));

  /* Copy it to the GPU, if there is one. In a reshape, -1 means "whatever size is left". */
  ext_tensor *matrix = ext_tensor_copy_to(on_cpu, best_place());
  require(matrix && ext_tensor_reshape(matrix, SHAPE(2, -1)) == EXT_OK);
  show_and_check("reshaped", matrix, VALUES(0, 40.5, 81, 121.5, 162, 202.5));

  /* A view shares the memory, with a shape and strides of its own. This one is the transpose. */
  ext_tensor *transposed = ext_tensor_view(matrix, SHAPE(3, 2), (int64_t[]){1, 3}, 0);
  show_and_check("transposed", transposed, VALUES(0, 121.5, 40.5, 162, 81, 202.5));

  /* A cast to an integer drops the fraction, and clamps what is out of range, on every device. */
  ext_tensor *bytes = ext_tensor_cast(matrix, EXT_INT8);
  show_and_check("as int8", bytes, VALUES(0, 40, 81, 121, 127, 127));

  /* DLPack shares memory with another framework, with no copy. Here this program both exports and
   * imports, so filling the import changes the matrix. */
  ext_tensor *imported = ext_tensor_from_dlpack(ext_tensor_to_dlpack(matrix));
  require(imported && ext_tensor_fill(imported, 7) == EXT_OK);
  show_and_check("shared", matrix, VALUES(7, 7, 7, 7, 7, 7));

  /* Asking for the elements as the wrong dtype is an error. */
  show_refusal(ext_tensor_data(bytes, EXT_FLOAT32) == NULL);

  /* Release handles in any order. Storage is freed with the last handle that uses it. */
  ext_tensor_release(on_cpu);
  ext_tensor_release(matrix);
  ext_tensor_release(transposed);
  ext_tensor_release(bytes);
  ext_tensor_release(imported);
  return 0;
}
