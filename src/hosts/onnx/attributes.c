/* Reads a node's attribute as an argument. ONNX Runtime gives a kernel no 64-bit float and no list
 * of strings, so any value may also be written as one string. */
#include <errno.h>
#include <locale.h>

#include "hosts/onnx/onnx.h"

/* ONNX Runtime gives one error code for a missing attribute and for one of another type, so this
 * must read the message. */
bool onnx_has_attribute(onnx_source source, const char *name) {
  const OrtApi *api = source.api;
  const OrtOpAttr *attribute;
  if (source.context)
    return onnx_succeeded(api,
                          api->ShapeInferContext_GetAttribute(source.context, name, &attribute));
  int64_t value;
  OrtStatus *status = api->KernelInfoGetAttribute_int64(source.info, name, &value);
  bool has_another_type = status && strstr(api->GetErrorMessage(status), "type don't match");
  return onnx_succeeded(api, status) || has_another_type;
}

/* Copies the attribute, if it has this type and `*bytes` are enough. If `data` is NULL it only
 * sets `*bytes`. */
static OrtStatus *copy(onnx_source source, const char *name, OrtOpAttrType type, void *data,
                       size_t *bytes) {
  const OrtApi *api = source.api;
  if (source.context) {
    const OrtOpAttr *attribute;
    OrtStatus *status = api->ShapeInferContext_GetAttribute(source.context, name, &attribute);
    return status ? status : api->ReadOpAttr(attribute, type, data, *bytes, bytes);
  }
  if (type == ORT_OP_ATTR_INT) return api->KernelInfoGetAttribute_int64(source.info, name, data);
  if (type == ORT_OP_ATTR_FLOAT) return api->KernelInfoGetAttribute_float(source.info, name, data);
  if (type == ORT_OP_ATTR_STRING)
    return api->KernelInfoGetAttribute_string(source.info, name, data, bytes);
  size_t size = type == ORT_OP_ATTR_INTS ? sizeof(int64_t) : sizeof(float), count = *bytes / size;
  OrtStatus *status = type == ORT_OP_ATTR_INTS
                          ? api->KernelInfoGetAttributeArray_int64(source.info, name, data, &count)
                          : api->KernelInfoGetAttributeArray_float(source.info, name, data, &count);
  *bytes = count * size;
  return status;
}

static size_t bytes_of(onnx_source source, const char *name, OrtOpAttrType type) {
  size_t bytes = 0;
  onnx_succeeded(source.api, copy(source, name, type, NULL, &bytes));
  return bytes;
}

static bool copied(onnx_source source, const char *name, OrtOpAttrType type, void *data,
                   size_t bytes) {
  return onnx_succeeded(source.api, copy(source, name, type, data, &bytes));
}

static bool parse(const char *text, ext_arg_kind kind, param_value *value) {
  char *end;
  errno = 0;
  if (kind == EXT_ARG_STRING) return value->string = text, true;
  if (kind == EXT_ARG_INT) {
    value->integer = strtoll(text, &end, 10);
    return end != text && !*end && !errno;
  }
  locale_t plain = newlocale(LC_ALL_MASK, "C", NULL); /* the host's may have a decimal comma */
  value->real = strtod_l(text, &end, plain);
  freelocale(plain);
  return end != text && !*end;
}

/* Ends the entry at its comma, and removes its escapes. Gives the text that follows. */
static char *cut_entry(char *entry) {
  char *from = entry;
  for (; *from && *from != ','; *entry++ = *from++) {
    if (*from == '\\' && from[1]) from++;
  }
  if (*from) from++;
  *entry = '\0';
  return from;
}

static ext_status refuse_text(const char *name, const char *text, ext_arg_kind kind) {
  return ext_fail(EXT_WRONG_TYPE, "%s holds '%.64s', which is not %s", name, text,
                  kind == EXT_ARG_INT ? "an int" : "a float");
}

static ext_status read_text(char *text, const char *name, const param *p, host_block **blocks,
                            ext_arg *arg) {
  ext_arg_kind kind = p->kind == PARAM_INPUT ? EXT_ARG_FLOAT : param_arg_kind(p);
  param_value *values = host_take_memory(blocks, p->is_list ? strlen(text) : 1, sizeof *values);
  if (!values) return EXT_OUT_OF_MEMORY;
  if (!p->is_list) {
    if (!parse(text, kind, values)) return refuse_text(name, text, kind);
    *arg = (ext_arg){p->name, kind, false, 1, {.integer = values->integer}};
    return EXT_OK;
  }
  *arg = ext_arg_list(p->name, kind, 0, values);
  for (char *next; *text; text = next) {
    next = cut_entry(text);
    if (!parse(text, kind, &values[arg->count++])) return refuse_text(name, text, kind);
  }
  return EXT_OK;
}

static ext_status read_any(onnx_source source, const char *name, const param *p,
                           host_block **blocks, ext_arg *arg) {
  int64_t integer = 0;
  float real = 0;
  if (copied(source, name, ORT_OP_ATTR_INT, &integer, sizeof integer))
    return *arg = ext_arg_int(p->name, integer), EXT_OK;
  if (copied(source, name, ORT_OP_ATTR_FLOAT, &real, sizeof real))
    return *arg = ext_arg_float(p->name, real), EXT_OK;

  /* An attribute of any other type reads as an empty list. */
  OrtOpAttrType type = bytes_of(source, name, ORT_OP_ATTR_INTS)     ? ORT_OP_ATTR_INTS
                       : bytes_of(source, name, ORT_OP_ATTR_FLOATS) ? ORT_OP_ATTR_FLOATS
                                                                    : ORT_OP_ATTR_STRING;
  size_t bytes = bytes_of(source, name, type);
  void *data = host_take_memory(blocks, bytes + 1, 1); /* not every release ends a string */
  if (!data) return EXT_OUT_OF_MEMORY;
  if (!copied(source, name, type, data, bytes)) {
    return ext_fail(EXT_WRONG_TYPE,
                    "%s has a type that ONNX Runtime can't give to an op; write a list of strings, "
                    "or an empty list, as one string, such as \"a,b\"",
                    name);
  }
  if (type == ORT_OP_ATTR_STRING) return read_text(data, name, p, blocks, arg);
  if (type == ORT_OP_ATTR_INTS)
    return *arg = ext_arg_list(p->name, EXT_ARG_INT, (int64_t)(bytes / sizeof integer), data),
           EXT_OK;

  size_t count = bytes / sizeof real;
  double *reals = host_take_memory(blocks, count, sizeof *reals);
  if (!reals) return EXT_OUT_OF_MEMORY;
  for (size_t i = 0; i < count; i++) reals[i] = ((const float *)data)[i];
  *arg = ext_arg_list(p->name, EXT_ARG_FLOAT, (int64_t)count, reals);
  return EXT_OK;
}

ext_status onnx_read_attribute(onnx_source source, const char *name, const param *p,
                               host_block **blocks, ext_arg *arg) {
  EXT_TRY(read_any(source, name, p, blocks, arg));
  /* A dtype must be given by name, as ONNX's number for it would be mistaken for one of ours. */
  if (p->kind != PARAM_DTYPE || arg->kind == EXT_ARG_STRING) return EXT_OK;
  return ext_fail(EXT_WRONG_TYPE, "%s is a number, but must be a name, such as \"float32\"", name);
}
