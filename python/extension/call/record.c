/* Describes a call that needs a gradient, for torch/_autograd/direct.py to add to the autograd
 * graph. It is in C because going through the arguments in Python takes longer than a small op
 * does. */
#include "call/call.h"

/* What the plan of the backward depends on, for one entry: a choice's value; True for a tensor that
 * needs a gradient; and otherwise the entry's type. Borrowed. */
static PyObject *key_item_of(const param *p, PyObject *entry) {
  if (p->kind == PARAM_CHOICE) return entry;
  bool may_be_tracked = p->kind == PARAM_INPUT && !p->shape_only && torch_adapter_if_plain(entry);
  if (may_be_tracked && native_facts_of(entry).needs_gradient) return Py_True;
  return (PyObject *)Py_TYPE(entry);
}

static int add_entry(call_record *record, const param *p, PyObject *entry) {
  if (PyList_Append(record->entries, entry) < 0) return -1;
  return PyList_Append(record->key_items, key_item_of(p, entry));
}

/* A list that is absent has no entries. */
static int add_list(call_record *record, const param *p, PyObject *list) {
  PyObject *items = list == Py_None ? PyTuple_New(0) : PySequence_Tuple(list);
  if (!items) return -1;
  int status = 0;
  for (Py_ssize_t k = 0; status == 0 && k < Py_SIZE(items); k++)
    status = add_entry(record, p, PyTuple_GetItem(items, k));
  record->lengths[record->list_count++] = Py_SIZE(items);
  Py_DECREF(items);
  return status;
}

static int add_value(call_record *record, const param *p, PyObject *value) {
  return p->is_list ? add_list(record, p, value) : add_entry(record, p, value);
}

int record_start(call_record *record, const ext_op *op, PyObject *const *given,
                 PyObject *defaults) {
  record->list_count = 0;
  record->entries = PyList_New(0);
  record->key_items = record->entries ? PyList_New(0) : NULL;
  if (!record->key_items) return -1;
  for (int i = 0; i < op->arg_count; i++) {
    PyObject *value = given[i] && given[i] != Py_None ? given[i] : PyTuple_GetItem(defaults, i);
    if (!value || add_value(record, &op->params[i], value) < 0) return -1;
  }
  return 0;
}

PyObject *record_finish(call_record *record, const ext_op *op, PyObject *results) {
  int count = op_output_count(op);
  for (int i = 0; i < count; i++) {
    PyObject *result = count == 1 ? results : PyTuple_GetItem(results, i);
    if (add_value(record, &op->params[op->arg_count + i], result) < 0) return NULL;
  }
  for (int i = 0; i < record->list_count; i++) {
    PyObject *length = PyLong_FromSsize_t(record->lengths[i]);
    int status = length ? PyList_Append(record->key_items, length) : -1;
    Py_XDECREF(length);
    if (status < 0) return NULL;
  }
  return PyList_AsTuple(record->key_items);
}

void record_release(call_record *record) {
  Py_XDECREF(record->entries);
  Py_XDECREF(record->key_items);
}
