#include "python/watch.h"

namespace cudatime {
namespace {

// Its fields never change, so like a tuple it needs no `tp_clear`.
struct Watch {
  PyObject base;
  PyObject* on_start;
  PyObject* on_stop;
  PyObject* name;
};

Watch& watch(PyObject* self) { return *reinterpret_cast<Watch*>(self); }

PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject*) {
  PyObject *on_start, *on_stop, *name;
  if (!PyArg_ParseTuple(arguments, "O!O!O:Watch", &PyTuple_Type, &on_start, &PyTuple_Type, &on_stop,
                        &name)) {
    return nullptr;
  }
  PyObject* self = type->tp_alloc(type, 0);
  if (self == nullptr) return nullptr;
  watch(self).on_start = Py_NewRef(on_start);
  watch(self).on_stop = Py_NewRef(on_stop);
  watch(self).name = Py_NewRef(name);
  return self;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(watch(self).on_start);
  Py_VISIT(watch(self).on_stop);
  Py_VISIT(watch(self).name);
  return 0;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  Py_DECREF(watch(self).on_start);
  Py_DECREF(watch(self).on_stop);
  Py_DECREF(watch(self).name);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* tell(PyObject* listeners, PyObject* result) {
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(listeners); ++index) {
    PyObject* answer = PyObject_CallNoArgs(PyTuple_GET_ITEM(listeners, index));
    if (answer == nullptr) return nullptr;
    Py_DECREF(answer);
  }
  return Py_NewRef(result);
}

PyObject* enter(PyObject* self, PyObject*) { return tell(watch(self).on_start, watch(self).name); }

PyObject* leave(PyObject* self, PyObject* const*, Py_ssize_t) {
  return tell(watch(self).on_stop, Py_None);
}

PyMethodDef methods[] = {
    {"__enter__", enter, METH_NOARGS, nullptr},
    {"__exit__", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(leave)), METH_FASTCALL,
     nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(create)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {Py_tp_methods, methods},
    {},
};

PyType_Spec spec{"lightning_cudatime._core.Watch", sizeof(Watch), 0,
                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};

}  // namespace

PyObject* new_watch_type() { return PyType_FromSpec(&spec); }

}  // namespace cudatime
