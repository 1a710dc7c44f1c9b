/* Turns XLA's attributes and buffers into the arguments and outputs of a call. */
#include "xla.h"

static ext_dtype dtype_of(XLA_FFI_DataType type) {
#define XLA_TYPE(constant, name, element, family, dlpack, torch, xla, ...) \
  [constant] = XLA_FFI_DataType_##xla,
  static const XLA_FFI_DataType types[DTYPE_END] = {EXT_DTYPES_(XLA_TYPE)};
  for (ext_dtype dtype = EXT_BOOL; type && dtype_is_valid(dtype); dtype++) {
    if (types[dtype] == type) return dtype;
  }
  return EXT_NO_DTYPE;
}

static const void *find(const XLA_FFI_CallFrame *frame, const char *name, XLA_FFI_AttrType type) {
  const XLA_FFI_Attrs *attrs = &frame->attrs;
  for (int64_t i = 0; i < attrs->size; i++) {
    if (attrs->types[i] == type && span_is(*attrs->names[i], name)) return attrs->attrs[i];
  }
  return NULL;
}

XLA_FFI_ByteSpan xla_string(const XLA_FFI_CallFrame *frame, const char *name) {
  const XLA_FFI_ByteSpan *string = find(frame, name, XLA_FFI_AttrType_STRING);
  return string ? *string : (XLA_FFI_ByteSpan){"", 0};
}

/* This can happen when a program that was saved with one release meets a built-in op of another. */
static ext_status refuse(const param *p) {
  return ext_fail(EXT_RUNTIME_ERROR, "the program does not give %s as it is declared", p->name);
}

static ext_status read_buffer(xla_call *call, const param *p, char letter, ext_tensor *tensor) {
  const XLA_FFI_CallFrame *frame = call->frame;
  bool is_input = p->kind == PARAM_INPUT;
  int64_t index = is_input ? call->operands_taken++ : call->results_taken++;
  if (index >= (is_input ? frame->args.size : frame->rets.size)) return refuse(p);
  const XLA_FFI_Buffer *buffer = is_input ? frame->args.args[index] : frame->rets.rets[index];

  static _Alignas(64) char nothing[1]; /* as NULL would mean that an empty buffer is unread */
  int unread = letter == XLA_SHAPE;
  void *data = buffer->data ? buffer->data : nothing;
  return ext_host_wrap(tensor, call->place, dtype_of(buffer->dtype), (int)buffer->rank - unread,
                       buffer->dims + unread, NULL, unread ? NULL : data);
}

/* The tensors that an attribute spells, as an array of pointers; NULL on failure. */
static ext_tensor **read_tensors(xla_call *call, const param *p, XLA_FFI_ByteSpan letters) {
  ext_tensor *tensors = xla_memory(call, letters.len * (sizeof *tensors + sizeof(void *)));
  if (!tensors) return NULL;
  ext_tensor **pointers = (ext_tensor **)(tensors + letters.len);
  for (size_t k = 0; k < letters.len; k++) {
    if (letters.ptr[k] == XLA_UNWANTED && p->kind == PARAM_OUTPUT) {
      pointers[k] = p->optional ? EXT_UNWANTED : NULL; /* the gradient of an absent input */
      continue;
    }
    pointers[k] = &tensors[k];
    if (read_buffer(call, p, letters.ptr[k], pointers[k]) != EXT_OK) return NULL;
  }
  return pointers;
}

ext_tensor **xla_read_output(ext_host *host, int output, int64_t count) {
  xla_call *call = (xla_call *)host;
  const param *p = &call->op->params[call->op->arg_count + output];
  XLA_FFI_ByteSpan letters = xla_string(call->frame, p->name);
  return letters.len == (size_t)count ? read_tensors(call, p, letters) : (refuse(p), NULL);
}

/* Kernels take numbers by value, so on a GPU this waits for the stream. */
static ext_status fetch_numbers(xla_call *call, const param *p, XLA_FFI_ByteSpan letters,
                                XLA_FFI_Array *numbers) {
  const XLA_FFI_Args *operands = &call->frame->args;
  int64_t *values = xla_memory(call, letters.len * sizeof *values);
  if (!values) return EXT_OUT_OF_MEMORY;
  for (size_t k = 0; k < letters.len; k++) {
    if (call->operands_taken >= operands->size) return refuse(p);
    const XLA_FFI_Buffer *buffer = operands->args[call->operands_taken++];
    if (buffer->rank != 0 || ext_dtype_size(dtype_of(buffer->dtype)) != sizeof *values)
      return refuse(p);
    EXT_TRY(ext_host_fetch(&values[k], buffer->data, call->place, sizeof *values));
  }
  *numbers = (XLA_FFI_Array){
      .dtype = letters.ptr[0] == XLA_FLOAT ? XLA_FFI_DataType_F64 : XLA_FFI_DataType_S64,
      .size = letters.len,
      .data = values};
  return EXT_OK;
}

/* A param's numbers, from the program or from buffers. `numbers->data` is NULL if it has none. */
static ext_status find_numbers(xla_call *call, const param *p, XLA_FFI_Array *numbers) {
  const XLA_FFI_Array *fixed = find(call->frame, p->name, XLA_FFI_AttrType_ARRAY);
  XLA_FFI_ByteSpan letters = xla_string(call->frame, p->name);
  *numbers = fixed ? *fixed : (XLA_FFI_Array){0};
  bool at_run_time = letters.len && (letters.ptr[0] == XLA_FLOAT || letters.ptr[0] == XLA_INT);
  return at_run_time ? fetch_numbers(call, p, letters, numbers) : EXT_OK;
}

/* Here and below, every argument is read as a list. One that is not declared a list has one entry,
 * or none if it is absent. */
static ext_status read_number(xla_call *call, const param *p, const XLA_FFI_Array *parts,
                              ext_arg *arg) {
  struct number {
    _Alignas(16) double value[2];
    ext_tensor tensor, *pointer;
  } *number = xla_memory(call, sizeof *number);
  if (!number) return EXT_OUT_OF_MEMORY;
  ext_dtype dtype = dtype_of(parts->dtype);
  if (ext_dtype_size(dtype) != sizeof(double) || parts->size < 1 || parts->size > 2)
    return refuse(p);
  memcpy(number->value, parts->data, parts->size * sizeof(double));
  EXT_TRY(ext_host_wrap(&number->tensor, ext_cpu(), parts->size == 2 ? EXT_COMPLEX128 : dtype, 0,
                        NULL, NULL, number->value));
  number->tensor.is_number = true;
  number->pointer = &number->tensor;
  *arg = ext_arg_list(NULL, EXT_ARG_TENSOR, 1, (const void *)&number->pointer);
  return EXT_OK;
}

static ext_status read_input(xla_call *call, const param *p, ext_arg *arg) {
  XLA_FFI_Array number;
  EXT_TRY(find_numbers(call, p, &number));
  if (number.data) return read_number(call, p, &number, arg);
  XLA_FFI_ByteSpan letters = xla_string(call->frame, p->name);
  ext_tensor **tensors = read_tensors(call, p, letters);
  *arg = ext_arg_list(NULL, EXT_ARG_TENSOR, (int64_t)letters.len, (const void *)tensors);
  return tensors ? EXT_OK : ext_last_status();
}

static ext_status read_numbers(xla_call *call, const param *p, ext_arg *arg) {
  XLA_FFI_Array array;
  EXT_TRY(find_numbers(call, p, &array));
  bool is_float = p->kind == PARAM_FLOAT;
  if (array.data && dtype_of(array.dtype) != (is_float ? EXT_FLOAT64 : EXT_INT64)) return refuse(p);
  *arg = ext_arg_list(NULL, param_arg_kind(p), (int64_t)array.size, array.data);
  return EXT_OK;
}

static ext_status read_strings(xla_call *call, const param *p, ext_arg *arg) {
  XLA_FFI_ByteSpan text = xla_string(call->frame, p->name);
  size_t count = 0;
  for (size_t i = 0; i < text.len; i++) count += text.ptr[i] == '\0';
  const char **strings = (const char **)xla_memory(call, count * sizeof *strings);
  if (!strings) return EXT_OUT_OF_MEMORY;
  for (size_t k = 0; k < count; k++, text.ptr += strlen(text.ptr) + 1) strings[k] = text.ptr;
  *arg = ext_arg_list(NULL, EXT_ARG_STRING, (int64_t)count, (const void *)strings);
  return EXT_OK;
}

static ext_status read_list(xla_call *call, const param *p, ext_arg *arg) {
  switch (param_arg_kind(p)) {
    case EXT_ARG_TENSOR: return read_input(call, p, arg);
    case EXT_ARG_STRING: return read_strings(call, p, arg);
    default: return read_numbers(call, p, arg);
  }
}

ext_status xla_read_arguments(xla_call *call, ext_arg *args) {
  for (int i = 0; i < call->op->arg_count; i++) {
    const param *p = &call->op->params[i];
    ext_arg list = {0};
    EXT_TRY(read_list(call, p, &list));
    if (!p->is_list && list.count != 1 && !(p->optional && list.count == 0)) return refuse(p);
    args[i] = p->is_list ? list : (ext_arg){.kind = list.kind};
    if (!p->is_list && list.count && list.as.list)
      memcpy(&args[i].as, list.as.list, sizeof args[i].as);
  }
  return EXT_OK;
}
