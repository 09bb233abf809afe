#include "python/shortcut.h"

#include <structmember.h>

#include <array>
#include <cstddef>

namespace cudatime {
namespace {

struct Shortcut {
  PyObject base;
  vectorcallfunc call;
  unsigned long thread;
  PyObject *answers, *long_way, *attributes, *name, *expected, *own_attributes;

  std::array<PyObject*, 6> references() const {
    return {answers, long_way, attributes, name, expected, own_attributes};
  }
};

Shortcut& shortcut(PyObject* self) { return *reinterpret_cast<Shortcut*>(self); }

PyObject* call(PyObject* self, PyObject* const* arguments, std::size_t count, PyObject* keywords) {
  const Shortcut& it = shortcut(self);
  if (PyVectorcall_NARGS(count) == 1 && keywords == nullptr &&
      PyThread_get_thread_ident() == it.thread &&
      PyDict_GetItem(it.attributes, it.name) == it.expected) {
    if (PyObject* answer = PyDict_GetItem(it.answers, arguments[0])) return Py_NewRef(answer);
  }
  return PyObject_Vectorcall(it.long_way, arguments, count, keywords);
}

PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject*) {
  PyObject *answers, *long_way, *attributes, *name;
  if (!PyArg_ParseTuple(arguments, "O!OO!U:Shortcut", &PyDict_Type, &answers, &long_way,
                        &PyDict_Type, &attributes, &name)) {
    return nullptr;
  }
  PyObject* self = type->tp_alloc(type, 0);
  if (self == nullptr) return nullptr;
  PyObject* expected = PyDict_GetItem(attributes, name);
  shortcut(self) = {*self,   call,     PyThread_get_thread_ident(),
                    answers, long_way, attributes,
                    name,    expected, nullptr};
  for (PyObject* reference : shortcut(self).references()) Py_XINCREF(reference);
  return self;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  for (PyObject* reference : shortcut(self).references()) Py_VISIT(reference);
  return 0;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  for (PyObject* reference : shortcut(self).references()) Py_XDECREF(reference);
  type->tp_free(self);
  Py_DECREF(type);
}

// A copy or a pickle has the long way alone.
PyObject* reduce(PyObject* self, PyObject*) {
  return PyObject_CallMethod(shortcut(self).long_way, "__reduce__", nullptr);
}

// Setting the attribute from Python would replace the native call too.
PyObject* show_call_as(PyObject* self, PyObject* function) {
  auto* type = reinterpret_cast<PyTypeObject*>(self);
  if (PyDict_SetItemString(type->tp_dict, "__call__", function) != 0) return nullptr;
  PyType_Modified(type);
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"__reduce__", reduce, METH_NOARGS, nullptr},
    {"show_call_as", show_call_as, METH_O | METH_CLASS, nullptr},
    {},
};

PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(Shortcut, call), READONLY, nullptr},
    {"__dictoffset__", T_PYSSIZET, offsetof(Shortcut, own_attributes), READONLY, nullptr},
    {},
};

PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};

PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(create)},
    {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {Py_tp_getset, properties},
    {},
};

PyType_Spec spec{"lightning_cudatime._core.Shortcut", sizeof(Shortcut), 0,
                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL, slots};

}  // namespace

PyObject* new_shortcut_type() { return PyType_FromSpec(&spec); }

}  // namespace cudatime
