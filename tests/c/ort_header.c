/* Compiles only if the adapter's declarations of ONNX Runtime's interface are right. It is built
 * against the real header, and with OWN_DECLARATIONS against the adapter's. */
#include <stddef.h>

#ifdef OWN_DECLARATIONS
#include "hosts/onnx/ort_api.h"
#else
#include <onnxruntime_c_api.h>

#include "hosts/onnx/ort_entries.h"
#endif

#define CHECK_MEMBER(table, position, result, name, ...)                                       \
  _Static_assert(offsetof(table, name) == (position) * sizeof(void *), #name " is elsewhere"); \
  _Static_assert(_Generic(((table *)0)->name, result (*)(__VA_ARGS__): 1, default: 0),         \
                 #name " has another type");
#define CHECK_FUNCTION(...) CHECK_MEMBER(OrtApi, __VA_ARGS__)
#define CHECK_BASE_FUNCTION(...) CHECK_MEMBER(OrtApiBase, __VA_ARGS__)
#define CHECK_CALLBACK(...) CHECK_MEMBER(OrtCustomOp, __VA_ARGS__)
#define CHECK_CONSTANT(name, value) _Static_assert((name) == (value), #name " has another value");
#define CHECK_ENUM(name) _Static_assert(sizeof(name) == sizeof(int), #name " is not an int");

ORT_FUNCTIONS(CHECK_FUNCTION)
ORT_BASE_FUNCTIONS(CHECK_BASE_FUNCTION)
ORT_CALLBACKS(CHECK_CALLBACK)
ORT_CONSTANTS(CHECK_CONSTANT)
CHECK_ENUM(ONNXTensorElementDataType)
CHECK_ENUM(OrtCustomOpInputOutputCharacteristic)
CHECK_ENUM(OrtErrorCode)
CHECK_ENUM(OrtMemType)
CHECK_ENUM(OrtOpAttrType)
