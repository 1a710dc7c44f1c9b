/* Converts statuses, dtypes and shapes between ONNX Runtime's forms and ours. */
#include "hosts/onnx/onnx.h"

ext_status onnx_check(const OrtApi *api, OrtStatus *status) {
  if (!status) return EXT_OK;
  ext_fail(EXT_RUNTIME_ERROR, "%s", api->GetErrorMessage(status));
  api->ReleaseStatus(status);
  return EXT_RUNTIME_ERROR;
}

bool onnx_succeeded(const OrtApi *api, OrtStatus *status) {
  if (status) api->ReleaseStatus(status);
  return !status;
}

OrtStatus *onnx_status_of(const OrtApi *api, ext_status status) {
  if (status == EXT_OK) return NULL;
  bool is_ours = status == EXT_RUNTIME_ERROR || status == EXT_OUT_OF_MEMORY;
  return api->CreateStatus(is_ours ? ORT_FAIL : ORT_INVALID_ARGUMENT, ext_last_error());
}

ext_status onnx_blame(const ext_op *op, ext_status status) {
  return status == EXT_OK ? EXT_OK : ext_fail(status, "%s: %s", op->name, ext_last_error());
}

ONNXTensorElementDataType onnx_type_of(ext_dtype dtype) {
#define ONNX_TYPE(constant, name, type, family, dlpack, torch, xla, onnx) \
  [constant] = ONNX_TENSOR_ELEMENT_DATA_TYPE_##onnx,
  static const ONNXTensorElementDataType types[DTYPE_END] = {EXT_DTYPES_(ONNX_TYPE)};
  return types[dtype];
}

ext_status onnx_check_output_dtype(const param *output, ext_dtype dtype) {
  if (onnx_type_of(dtype)) return EXT_OK;
  return ext_fail(EXT_WRONG_TYPE, "%s would be %s, which ONNX Runtime has no tensors of",
                  output->name, ext_dtype_name(dtype));
}

ext_status onnx_read_layout(const OrtApi *api, const OrtTensorTypeAndShapeInfo *info,
                            const char *label, onnx_layout *layout) {
  ONNXTensorElementDataType type;
  size_t ndim;
  ONNX_TRY(api, GetTensorElementType(info, &type));
  ONNX_TRY(api, GetDimensionsCount(info, &ndim));
  ONNX_TRY(api, GetDimensions(info, layout->shape, ndim < EXT_MAX_NDIM ? ndim : EXT_MAX_NDIM));
  layout->ndim = (int)ndim;
  layout->dtype = EXT_NO_DTYPE;
  for (ext_dtype each = EXT_BOOL; type && dtype_is_valid(each); each++) {
    if (onnx_type_of(each) == type) layout->dtype = each;
  }
  if (!layout->dtype) {
    return ext_fail(EXT_WRONG_TYPE, "%s has ONNX's element type %d, which ext_tensor lacks", label,
                    (int)type);
  }
  if (ndim <= EXT_MAX_NDIM) return EXT_OK;
  return ext_fail(EXT_INVALID_ARGUMENT, "%s has rank %zu, but the limit is %d", label, ndim,
                  EXT_MAX_NDIM);
}
