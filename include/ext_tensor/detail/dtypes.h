/* Internal: the one list of dtypes. The enum ext_dtype, the names and sizes, the C++ traits and
 * each host's table are all made from it, by passing a macro as X (the "X macro" idiom).
 *
 * To add a dtype, append a row. A row's position is the dtype's number in compiled op libraries
 * and in saved ops, so rows never move. Then give it an element type in numeric.h, and its
 * conversions in convert.h.
 *
 * The family is one of these:
 *
 *   BOOL, INT, UINT, FLOAT, COMPLEX   as usual
 *   SCALE                             a power of two, with no sign and no zero
 *   PACKED                            two values in each element, so it is stored but never cast
 *
 * The last four columns give each host's name for the dtype, without its prefix. For float32 the
 * full names are kDLFloat, at::kFloat, XLA_FFI_DataType_F32 and
 * ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT. INVALID and UNDEFINED mean that the dtype does not cross to
 * that host. XLA and ONNX do have 4-bit floats, but their shapes count single values, where ours
 * and PyTorch's count pairs. */
#ifndef EXT_TENSOR_DETAIL_DTYPES_H
#define EXT_TENSOR_DETAIL_DTYPES_H

/* clang-format off */
#define EXT_DTYPES_(X) \
/*  constant              name                element type          family   DLPack          PyTorch           XLA        ONNX */ \
  X(EXT_BOOL,             "bool",             bool,                 BOOL,    Bool,           Bool,             PRED,      BOOL) \
  X(EXT_INT8,             "int8",             int8_t,               INT,     Int,            Char,             S8,        INT8) \
  X(EXT_INT16,            "int16",            int16_t,              INT,     Int,            Short,            S16,       INT16) \
  X(EXT_INT32,            "int32",            int32_t,              INT,     Int,            Int,              S32,       INT32) \
  X(EXT_INT64,            "int64",            int64_t,              INT,     Int,            Long,             S64,       INT64) \
  X(EXT_UINT8,            "uint8",            uint8_t,              UINT,    UInt,           Byte,             U8,        UINT8) \
  X(EXT_UINT16,           "uint16",           uint16_t,             UINT,    UInt,           UInt16,           U16,       UINT16) \
  X(EXT_UINT32,           "uint32",           uint32_t,             UINT,    UInt,           UInt32,           U32,       UINT32) \
  X(EXT_UINT64,           "uint64",           uint64_t,             UINT,    UInt,           UInt64,           U64,       UINT64) \
  X(EXT_FLOAT8_E4M3FN,    "float8_e4m3fn",    ext_float8_e4m3fn,    FLOAT,   Float8_e4m3fn,  Float8_e4m3fn,    F8E4M3FN,  FLOAT8E4M3FN) \
  X(EXT_FLOAT8_E5M2,      "float8_e5m2",      ext_float8_e5m2,      FLOAT,   Float8_e5m2,    Float8_e5m2,      F8E5M2,    FLOAT8E5M2) \
  X(EXT_FLOAT16,          "float16",          ext_float16,          FLOAT,   Float,          Half,             F16,       FLOAT16) \
  X(EXT_BFLOAT16,         "bfloat16",         ext_bfloat16,         FLOAT,   Bfloat,         BFloat16,         BF16,      BFLOAT16) \
  X(EXT_FLOAT32,          "float32",          float,                FLOAT,   Float,          Float,            F32,       FLOAT) \
  X(EXT_FLOAT64,          "float64",          double,               FLOAT,   Float,          Double,           F64,       DOUBLE) \
  X(EXT_COMPLEX64,        "complex64",        ext_complex64,        COMPLEX, Complex,        ComplexFloat,     C64,       UNDEFINED) \
  X(EXT_COMPLEX128,       "complex128",       ext_complex128,       COMPLEX, Complex,        ComplexDouble,    C128,      UNDEFINED) \
  X(EXT_FLOAT8_E8M0FNU,   "float8_e8m0fnu",   ext_float8_e8m0fnu,   SCALE,   Float8_e8m0fnu, Float8_e8m0fnu,   F8E8M0FNU, UNDEFINED) \
  X(EXT_FLOAT4_E2M1FN_X2, "float4_e2m1fn_x2", ext_float4_e2m1fn_x2, PACKED,  Float4_e2m1fn,  Float4_e2m1fn_x2, INVALID,   UNDEFINED)
/* clang-format on */

#endif
