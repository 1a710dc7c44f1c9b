/* Fuzzes the import of DLPack tensors. An input gives each field of a descriptor, over a buffer of
 * known bytes. */
#include <dlpack/dlpack.h>
#include <ext_tensor/ops.h>

#include "fuzz.h"

enum { BUFFER_BYTES = 4096, MOST_READ = 4096 }; /* elements, as zero strides allow any number */

static char *buffer;
static int deletions;

static void delete_versioned(DLManagedTensorVersioned *managed) { deletions += managed != NULL; }
static void delete_legacy(DLManagedTensor *managed) { deletions += managed != NULL; }

/* In a block of just its size, so that a read past it is seen. */
static int64_t *next_dims(stream *s, int ndim) {
  if (ndim < 0 || ndim > 2 * EXT_MAX_NDIM || next_byte(s) == 255) return NULL;
  int64_t *dims = malloc(ndim ? (size_t)ndim * sizeof *dims : 1);
  for (int d = 0; d < ndim; d++) dims[d] = next_number(s);
  return dims;
}

static DLTensor next_descriptor(stream *s) {
  DLTensor t = {.data = next_byte(s) == 255 ? NULL : buffer};
  t.device.device_type = (DLDeviceType)(next_byte(s) ^ kDLCPU);
  t.device.device_id = (int32_t)next_number(s);
  t.dtype.code = (uint8_t)next_byte(s);
  t.dtype.bits = (uint8_t)(next_byte(s) ^ 32);
  t.dtype.lanes = (uint16_t)(next_number(s) ^ 1);
  t.byte_offset = (uint64_t)next_number(s) ^ BUFFER_BYTES / 2;
  t.ndim = (int32_t)next_number(s);
  t.shape = next_dims(s, t.ndim);
  t.strides = next_dims(s, t.ndim);
  return t;
}

/* Where the descriptor says that an element is, in bytes from the buffer. */
static __int128 address_of(const DLTensor *t, int64_t index) {
  __int128 offset = 0;
  if (!t->strides) offset = index;
  for (int d = t->ndim - 1; t->strides && d >= 0; index /= t->shape[d--])
    offset += (__int128)(index % t->shape[d]) * t->strides[d];
  return t->byte_offset + offset * (t->dtype.bits / 8);
}

/* No importer can know that a descriptor lies about its memory, so only a true one is read. */
static bool is_readable(const DLTensor *t, int64_t size) {
  for (int64_t i = 0; i < size && size <= MOST_READ; i++) {
    if (address_of(t, i) < 0 || address_of(t, i) + t->dtype.bits / 8 > BUFFER_BYTES) return false;
  }
  return size <= MOST_READ;
}

static void check_copy(const DLTensor *t, const ext_tensor *tensor) {
  ext_tensor *copy = ext_tensor_copy_to(tensor, ext_cpu());
  const char *values = ext_tensor_data(copy, ext_tensor_dtype(tensor));
  size_t bytes = t->dtype.bits / 8;
  REQUIRE(values);
  for (int64_t i = 0; i < ext_tensor_size(tensor); i++)
    REQUIRE(memcmp(values + (size_t)i * bytes, buffer + address_of(t, i), bytes) == 0);
  ext_tensor_release(copy);
}

static void compute(stream *s, ext_tensor *tensor) {
  ext_tensor *cast = ext_tensor_cast(tensor, (ext_dtype)(next_byte(s) % EXT_COMPLEX128 + 1));
  REQUIRE(cast || ext_tensor_size(tensor) == 0); /* whose other dims may be past the limit */
  ext_tensor_release(ext_elementwise_add(tensor, tensor, -1));
  if (ext_tensor_copy_from(tensor, cast) == EXT_OK) REQUIRE(ext_tensor_fill(tensor, 1) == EXT_OK);
  ext_tensor_release(cast);
}

/* These touch no element, so any descriptor will do. */
static void rearrange(stream *s, ext_tensor *tensor) {
  int ndim = next_byte(s) % 5;
  int64_t *shape = next_dims(s, ndim), *strides = next_dims(s, ndim);
  ext_tensor_release(ext_tensor_view(tensor, ndim, shape, strides, next_number(s)));
  ext_tensor *again = ext_tensor_from_dlpack(ext_tensor_to_dlpack(tensor));
  REQUIRE(again);
  if (ext_tensor_reshape(again, ndim, shape) == EXT_OK)
    REQUIRE(ext_tensor_size(again) == ext_tensor_size(tensor));
  ext_tensor_release(again);
  free(shape);
  free(strides);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  stream s = {data, data + size};
  if (!buffer) buffer = malloc(BUFFER_BYTES);
  for (int i = 0; i < BUFFER_BYTES; i++) buffer[i] = (char)(i * 7 + i / 256);
  deletions = 0;

  int form = next_byte(&s);
  DLTensor t = next_descriptor(&s);
  DLManagedTensor legacy = {.dl_tensor = t, .deleter = delete_legacy};
  DLManagedTensorVersioned versioned = {.version = {(uint32_t)(form >> 6 ^ 1), (uint32_t)form},
                                        .flags = (uint64_t)form >> 1 & 7,
                                        .dl_tensor = t,
                                        .deleter = delete_versioned};
  ext_tensor *tensor =
      form & 1 ? ext_tensor_from_legacy_dlpack(&legacy) : ext_tensor_from_dlpack(&versioned);
  REQUIRE(tensor ? deletions == 0 : ext_last_status() == EXT_BAD_BUFFER);
  if (tensor) rearrange(&s, tensor);
  if (tensor && is_readable(&t, ext_tensor_size(tensor))) {
    check_copy(&t, tensor);
    compute(&s, tensor);
  }
  ext_tensor_release(tensor);
  REQUIRE(deletions == 1);
  free(t.shape);
  free(t.strides);
  return 0;
}
