/* Imports and exports tensors by DLPack, the struct through which frameworks share memory with no
 * copy. It has two forms: DLManagedTensorVersioned, and the legacy DLManagedTensor before it. */
#include <dlpack/dlpack.h>
#include <stdlib.h>

#include "base/dtype.h"
#include "base/error.h"
#include "tensor/tensor.h"

static ext_status place_of(DLDevice device, ext_place *place) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost: *place = ext_cpu(); return EXT_OK;
    case kDLCUDA:
    case kDLCUDAManaged: *place = ext_gpu(device.device_id); return EXT_OK;
    default:
      return ext_fail(EXT_BAD_BUFFER, "DLPack device type %d is neither the CPU nor CUDA",
                      (int)device.device_type);
  }
}

/* DLPack describes a packed element as a short vector: float4_e2m1fn_x2 is two lanes of
 * four bits. */
#define LANES(family) (FAMILY_##family == FAMILY_PACKED ? 2 : 1)
#define DLPACK_TYPE(constant, name, type, family, code, ...) \
  [constant] = {kDL##code, 8 * sizeof(type) / LANES(family), LANES(family)},
static const DLDataType dlpack_types[DTYPE_END] = {EXT_DTYPES_(DLPACK_TYPE)};

static ext_status dtype_of(DLDataType type, ext_dtype *dtype) {
  for (*dtype = DTYPE_END - 1; *dtype > EXT_NO_DTYPE; --*dtype) {
    const DLDataType ours = dlpack_types[*dtype];
    if (ours.code == type.code && ours.bits == type.bits && ours.lanes == type.lanes) return EXT_OK;
  }
  if (type.code == kDLFloat4_e2m1fn) {
    return ext_fail(EXT_BAD_BUFFER,
                    "4-bit floats must come in pairs, as float4_e2m1fn_x2, which DLPack describes "
                    "as 2 lanes of 4 bits; this dtype has %d of %d",
                    type.lanes, type.bits);
  }
  if (type.lanes != 1)
    return ext_fail(EXT_BAD_BUFFER, "the DLPack dtype has %d lanes, but must have 1", type.lanes);
  return ext_fail(EXT_BAD_BUFFER, "the DLPack dtype with code %d and %d bits is not supported",
                  type.code, type.bits);
}

ext_status tensor_from_dltensor(ext_tensor *tensor, const void *dltensor) {
  const DLTensor *from = dltensor;
  ext_place place = ext_cpu();
  ext_dtype dtype = EXT_NO_DTYPE;
  EXT_TRY(place_of(from->device, &place));
  /* DLPack gives the device id 0 for all managed memory, so ask CUDA whose it is. */
  if (from->device.device_type == kDLCUDAManaged) gpu_find_owner(from->data, &place.index);
  EXT_TRY(dtype_of(from->dtype, &dtype));
  if (tensor_init(tensor, place, dtype, from->ndim, from->shape) != EXT_OK) {
    return ext_fail(EXT_BAD_BUFFER, "%s", ext_last_error());
  }
  if (from->byte_offset > MAX_BYTES) {
    return ext_fail(EXT_BAD_BUFFER, "the byte offset %zu overflows the address",
                    (size_t)from->byte_offset);
  }
  return tensor_point_at(tensor, from->data ? (char *)from->data + from->byte_offset : NULL,
                         from->strides);
}

ext_status tensor_from_versioned(ext_tensor *tensor, const DLManagedTensorVersioned *managed) {
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    return ext_fail(EXT_BAD_BUFFER, "the DLPack version is %u.%u, but only %d.x can be read",
                    managed->version.major, managed->version.minor, DLPACK_MAJOR_VERSION);
  }
  EXT_TRY(tensor_from_dltensor(tensor, &managed->dl_tensor));
  tensor->read_only = managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY;
  return EXT_OK;
}

static void delete_versioned(void *owner) {
  DLManagedTensorVersioned *managed = owner;
  managed->deleter(managed);
}

static void delete_legacy(void *owner) {
  DLManagedTensor *managed = owner;
  managed->deleter(managed);
}

ext_tensor *ext_tensor_from_dlpack(DLManagedTensorVersioned *managed) {
  if (!managed) return FAIL_NULL(EXT_INVALID_ARGUMENT, "from_dlpack: the managed tensor is NULL");
  ext_tensor fields;
  bool valid = tensor_from_versioned(&fields, managed) == EXT_OK;

  if (!valid) error_prefix(__func__);
  return tensor_adopt(valid ? &fields : NULL, managed->deleter ? delete_versioned : NULL, managed);
}

ext_tensor *ext_tensor_from_legacy_dlpack(DLManagedTensor *managed) {
  if (!managed) return FAIL_NULL(EXT_INVALID_ARGUMENT, "from_dlpack: the managed tensor is NULL");
  ext_tensor fields;
  bool valid = tensor_from_dltensor(&fields, &managed->dl_tensor) == EXT_OK;

  if (!valid) error_prefix(__func__);
  return tensor_adopt(valid ? &fields : NULL, managed->deleter ? delete_legacy : NULL, managed);
}

/* What an export allocates. DLPack points to a shape and strides, so it keeps a handle of its own,
 * which a later reshape of the tensor does not change. */
typedef struct exported {
  union {
    DLManagedTensorVersioned versioned;
    DLManagedTensor legacy;
  } as;
  ext_tensor handle;
} exported;

static void end_export(exported *e) {
  storage_release(e->handle.storage);
  free(e);
}

static void end_versioned(DLManagedTensorVersioned *managed) { end_export(managed->manager_ctx); }
static void end_legacy(DLManagedTensor *managed) { end_export(managed->manager_ctx); }

static exported *begin_export(const ext_tensor *tensor, DLTensor *described) {
  if (tensor_check_readable(tensor, "to_dlpack: the tensor") != EXT_OK || !tensor ||
      storage_begin_export(tensor->storage) != EXT_OK)
    return NULL;
  exported *e = malloc(sizeof *e);
  if (!e) {
    error_no_memory(sizeof *e);
    return NULL;
  }
  tensor_assign(&e->handle, tensor);
  storage_retain(tensor->storage);
  *described = (DLTensor){
      .data = tensor->size ? tensor->data : NULL,
      .device = {place_is_gpu(tensor->place) ? kDLCUDA : kDLCPU, tensor->place.index},
      .ndim = tensor->ndim,
      .dtype = dlpack_types[tensor->dtype],
      .shape = e->handle.shape,
      .strides = e->handle.strides,
  };
  return e;
}

DLManagedTensorVersioned *ext_tensor_to_dlpack(const ext_tensor *tensor) {
  DLTensor described;
  exported *e = begin_export(tensor, &described);
  if (!e) return NULL;
  e->as.versioned = (DLManagedTensorVersioned){
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .manager_ctx = e,
      .deleter = end_versioned,
      .flags = tensor->read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0,
      .dl_tensor = described,
  };
  return &e->as.versioned;
}

DLManagedTensor *ext_tensor_to_legacy_dlpack(const ext_tensor *tensor) {
  if (tensor && tensor->read_only) {
    return FAIL_NULL(EXT_BAD_BUFFER,
                     "to_dlpack: the tensor is read-only, which legacy DLPack can't say; use the "
                     "versioned form, or a copy");
  }
  DLTensor described;
  exported *e = begin_export(tensor, &described);
  if (!e) return NULL;
  e->as.legacy = (DLManagedTensor){.dl_tensor = described, .manager_ctx = e, .deleter = end_legacy};
  return &e->as.legacy;
}
