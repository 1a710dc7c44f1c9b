/* The parts of ONNX Runtime's C interface that the adapter uses, as lists. ort_api.h makes
 * declarations of them, and tests/c/ort_header.c holds each to ONNX Runtime's own header. */
#pragma once

/* clang-format off */

/* X(position in the table OrtApi, result, name, parameters...). That table only grows at its end. */
#define ORT_FUNCTIONS(X) \
  X(0, OrtStatus *, CreateStatus, OrtErrorCode, const char *) \
  X(2, const char *, GetErrorMessage, const OrtStatus *) \
  X(26, OrtStatus *, CreateCustomOpDomain, const char *, OrtCustomOpDomain **) \
  X(27, OrtStatus *, CustomOpDomain_Add, OrtCustomOpDomain *, const OrtCustomOp *) \
  X(28, OrtStatus *, AddCustomOpDomain, OrtSessionOptions *, OrtCustomOpDomain *) \
  X(51, OrtStatus *, GetTensorMutableData, OrtValue *, void **) \
  X(55, OrtStatus *, CastTypeInfoToTensorInfo, const OrtTypeInfo *, \
    const OrtTensorTypeAndShapeInfo **) \
  X(57, OrtStatus *, CreateTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo **) \
  X(58, OrtStatus *, SetTensorElementType, OrtTensorTypeAndShapeInfo *, ONNXTensorElementDataType) \
  X(59, OrtStatus *, SetDimensions, OrtTensorTypeAndShapeInfo *, const int64_t *, size_t) \
  X(60, OrtStatus *, GetTensorElementType, const OrtTensorTypeAndShapeInfo *, \
    ONNXTensorElementDataType *) \
  X(61, OrtStatus *, GetDimensionsCount, const OrtTensorTypeAndShapeInfo *, size_t *) \
  X(62, OrtStatus *, GetDimensions, const OrtTensorTypeAndShapeInfo *, int64_t *, size_t) \
  X(63, OrtStatus *, GetSymbolicDimensions, const OrtTensorTypeAndShapeInfo *, const char **, \
    size_t) \
  X(65, OrtStatus *, GetTensorTypeAndShape, const OrtValue *, OrtTensorTypeAndShapeInfo **) \
  X(72, OrtStatus *, MemoryInfoGetId, const OrtMemoryInfo *, int *) \
  X(75, OrtStatus *, AllocatorAlloc, OrtAllocator *, size_t, void **) \
  X(76, OrtStatus *, AllocatorFree, OrtAllocator *, void *) \
  X(77, OrtStatus *, AllocatorGetInfo, const OrtAllocator *, const OrtMemoryInfo **) \
  X(85, OrtStatus *, KernelInfoGetAttribute_float, const OrtKernelInfo *, const char *, float *) \
  X(86, OrtStatus *, KernelInfoGetAttribute_int64, const OrtKernelInfo *, const char *, int64_t *) \
  X(87, OrtStatus *, KernelInfoGetAttribute_string, const OrtKernelInfo *, const char *, char *, \
    size_t *) \
  X(90, OrtStatus *, KernelContext_GetInput, const OrtKernelContext *, size_t, const OrtValue **) \
  X(91, OrtStatus *, KernelContext_GetOutput, OrtKernelContext *, size_t, const int64_t *, size_t, \
    OrtValue **) \
  X(93, void, ReleaseStatus, OrtStatus *) \
  X(98, void, ReleaseTypeInfo, OrtTypeInfo *) \
  X(99, void, ReleaseTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo *) \
  X(101, void, ReleaseCustomOpDomain, OrtCustomOpDomain *) \
  X(130, OrtStatus *, AddSessionConfigEntry, OrtSessionOptions *, const char *, const char *) \
  X(132, void, ReleaseAllocator, OrtAllocator *) \
  X(162, OrtStatus *, KernelInfoGetAttributeArray_float, const OrtKernelInfo *, const char *, \
    float *, size_t *) \
  X(163, OrtStatus *, KernelInfoGetAttributeArray_int64, const OrtKernelInfo *, const char *, \
    int64_t *, size_t *) \
  X(193, OrtStatus *, KernelContext_GetGPUComputeStream, const OrtKernelContext *, void **) \
  X(230, OrtStatus *, KernelInfo_GetInputCount, const OrtKernelInfo *, size_t *) \
  X(231, OrtStatus *, KernelInfo_GetOutputCount, const OrtKernelInfo *, size_t *) \
  X(233, OrtStatus *, KernelInfo_GetOutputName, const OrtKernelInfo *, size_t, char *, size_t *) \
  X(234, OrtStatus *, KernelInfo_GetInputTypeInfo, const OrtKernelInfo *, size_t, OrtTypeInfo **) \
  X(238, OrtStatus *, GetSessionConfigEntry, const OrtSessionOptions *, const char *, char *, \
    size_t *) \
  X(249, OrtStatus *, KernelInfoGetConstantInput_tensor, const OrtKernelInfo *, size_t, int *, \
    const OrtValue **) \
  X(267, OrtStatus *, ShapeInferContext_GetInputCount, const OrtShapeInferContext *, size_t *) \
  X(268, OrtStatus *, ShapeInferContext_GetInputTypeShape, const OrtShapeInferContext *, size_t, \
    OrtTensorTypeAndShapeInfo **) \
  X(269, OrtStatus *, ShapeInferContext_GetAttribute, const OrtShapeInferContext *, const char *, \
    const OrtOpAttr **) \
  X(270, OrtStatus *, ShapeInferContext_SetOutputTypeShape, const OrtShapeInferContext *, size_t, \
    const OrtTensorTypeAndShapeInfo *) \
  X(271, OrtStatus *, SetSymbolicDimensions, OrtTensorTypeAndShapeInfo *, const char **, size_t) \
  X(272, OrtStatus *, ReadOpAttr, const OrtOpAttr *, OrtOpAttrType, void *, size_t, size_t *) \
  X(278, OrtStatus *, KernelInfoGetAllocator, const OrtKernelInfo *, OrtMemType, OrtAllocator **)

/* The same for the whole of OrtApiBase. */
#define ORT_BASE_FUNCTIONS(X) \
  X(0, const OrtApi *, GetApi, uint32_t) \
  X(1, const char *, GetVersionString, void)

/* The same for the whole of OrtCustomOp, as version 18 has it. Position 0 holds that version. */
#define ORT_CALLBACKS(X) \
  X(1, void *, CreateKernel, const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *) \
  X(2, const char *, GetName, const OrtCustomOp *) \
  X(3, const char *, GetExecutionProviderType, const OrtCustomOp *) \
  X(4, ONNXTensorElementDataType, GetInputType, const OrtCustomOp *, size_t) \
  X(5, size_t, GetInputTypeCount, const OrtCustomOp *) \
  X(6, ONNXTensorElementDataType, GetOutputType, const OrtCustomOp *, size_t) \
  X(7, size_t, GetOutputTypeCount, const OrtCustomOp *) \
  X(8, void, KernelCompute, void *, OrtKernelContext *) \
  X(9, void, KernelDestroy, void *) \
  X(10, OrtCustomOpInputOutputCharacteristic, GetInputCharacteristic, const OrtCustomOp *, size_t) \
  X(11, OrtCustomOpInputOutputCharacteristic, GetOutputCharacteristic, const OrtCustomOp *, size_t) \
  X(12, OrtMemType, GetInputMemoryType, const OrtCustomOp *, size_t) \
  X(13, int, GetVariadicInputMinArity, const OrtCustomOp *) \
  X(14, int, GetVariadicInputHomogeneity, const OrtCustomOp *) \
  X(15, int, GetVariadicOutputMinArity, const OrtCustomOp *) \
  X(16, int, GetVariadicOutputHomogeneity, const OrtCustomOp *) \
  X(17, OrtStatus *, CreateKernelV2, const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *, \
    void **) \
  X(18, OrtStatus *, KernelComputeV2, void *, OrtKernelContext *) \
  X(19, OrtStatus *, InferOutputShapeFn, const OrtCustomOp *, OrtShapeInferContext *) \
  X(20, int, GetStartVersion, const OrtCustomOp *) \
  X(21, int, GetEndVersion, const OrtCustomOp *) \
  X(22, size_t, GetMayInplace, int **, int **) \
  X(23, void, ReleaseMayInplace, int *, int *) \
  X(24, size_t, GetAliasMap, int **, int **) \
  X(25, void, ReleaseAliasMap, int *, int *)

/* X(name, value). */
#define ORT_CONSTANTS(X) \
  X(ORT_FAIL, 1) \
  X(ORT_INVALID_ARGUMENT, 2) \
  X(ORT_OP_ATTR_INT, 1) \
  X(ORT_OP_ATTR_INTS, 2) \
  X(ORT_OP_ATTR_FLOAT, 3) \
  X(ORT_OP_ATTR_FLOATS, 4) \
  X(ORT_OP_ATTR_STRING, 5) \
  X(OrtMemTypeDefault, 0) \
  X(INPUT_OUTPUT_VARIADIC, 2) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED, 0) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, 1) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, 2) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, 3) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16, 4) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16, 5) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, 6) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, 7) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, 9) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, 10) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, 11) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32, 12) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64, 13) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, 16) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN, 17) \
  X(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2, 19)

/* clang-format on */
