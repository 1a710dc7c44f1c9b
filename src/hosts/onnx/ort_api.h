/* Stands in for onnxruntime_c_api.h, which ONNX Runtime's wheels lack, so that every install can
 * build the adapter. Nothing is linked: ONNX Runtime hands the adapter a table of its functions. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "hosts/onnx/ort_entries.h"

typedef union OrtApi OrtApi;
typedef struct OrtAllocator OrtAllocator;
typedef struct OrtCustomOp OrtCustomOp;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtMemoryInfo OrtMemoryInfo;
typedef struct OrtOpAttr OrtOpAttr;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtShapeInferContext OrtShapeInferContext;
typedef struct OrtStatus OrtStatus;
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtTypeInfo OrtTypeInfo;
typedef struct OrtValue OrtValue;

/* These are enums there. */
typedef int ONNXTensorElementDataType, OrtCustomOpInputOutputCharacteristic, OrtErrorCode,
    OrtMemType, OrtOpAttrType;

#define ORT_CONSTANT(name, value) name = value,
#define ORT_MEMBER(position, result, name, ...) result (*name)(__VA_ARGS__);

/* Each member of the union skips to its own function's position. */
#define ORT_MEMBER_AT(position, result, name, ...) \
  struct {                                         \
    void *before_##name[position];                 \
    result (*name)(__VA_ARGS__);                   \
  };

enum { ORT_CONSTANTS(ORT_CONSTANT) };

union OrtApi {
  ORT_FUNCTIONS(ORT_MEMBER_AT)
};

typedef struct OrtApiBase {
  ORT_BASE_FUNCTIONS(ORT_MEMBER)
} OrtApiBase;

struct OrtCustomOp {
  uint32_t version;
  ORT_CALLBACKS(ORT_MEMBER)
};
