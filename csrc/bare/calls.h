// Calls to and from Python at the cost of the C API. pybind11's own cost as much as a call of a
// function written in Python, which is what the native path is there to avoid.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace fastmove::bare {

namespace py = pybind11;

// Owns the result of a call of the C API, or throws its error.
//
// At exit Python ends a daemon thread that asks for the GIL by unwinding its stack. The callers'
// references would then be dropped without the GIL, so sleep instead, as Python 3.14 does.
template <class Call>
py::object result_of(Call call) {
  PyObject* result = nullptr;
  try {
    result = call();
  } catch (const std::exception&) {
    throw;
  } catch (...) {
    for (;;) pause();
  }
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// An interned string, which is never freed.
inline py::handle name(const char* text) {
  return result_of([&] { return PyUnicode_InternFromString(text); }).release();
}

inline py::object get(py::handle object, py::handle attribute) {
  return result_of([&] { return PyObject_GetAttr(object.ptr(), attribute.ptr()); });
}

template <class... Arguments>
py::object call(py::handle function, const Arguments&... arguments) {
  PyObject* all[] = {arguments.ptr()...};
  return result_of(
      [&] { return PyObject_Vectorcall(function.ptr(), all, sizeof...(arguments), nullptr); });
}

template <class... Arguments>
py::object call_method(py::handle object, py::handle method, const Arguments&... arguments) {
  PyObject* all[] = {object.ptr(), arguments.ptr()...};
  return result_of([&] {
    return PyObject_VectorcallMethod(method.ptr(), all, 1 + sizeof...(arguments), nullptr);
  });
}

template <class... Items>
py::object tuple_of(const Items&... items) {
  return result_of([&] { return PyTuple_Pack(sizeof...(items), items.ptr()...); });
}

inline bool checked(int answer) {
  if (answer < 0) throw py::error_already_set();
  return answer > 0;
}

inline bool is_true(py::handle value) { return checked(PyObject_IsTrue(value.ptr())); }

inline bool compare(py::handle left, int relation, py::handle right) {
  return checked(PyObject_RichCompareBool(left.ptr(), right.ptr(), relation));
}

// Null if the dict lacks the key.
inline py::object find(py::handle dict, py::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return py::reinterpret_borrow<py::object>(value);
}

inline py::handle item(py::handle tuple, Py_ssize_t index) {
  PyObject* value = PyTuple_GetItem(tuple.ptr(), index);
  if (!value) throw py::error_already_set();
  return value;
}

inline py::handle type_of(py::handle object) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object.ptr()));
}

// A function of one argument that calls `Body(state, argument)`. Its state is a tuple, so the
// collector sees all that it holds.
template <py::object (*Body)(py::handle, py::handle), class... State>
py::object closure(const State&... state) {
  PyCFunction enter = [](PyObject* self, PyObject* argument) -> PyObject* {
    try {
      return Body(self, argument).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef definition{"native", enter, METH_O, nullptr};
  py::object self = tuple_of(state...);
  return result_of([&] { return PyCFunction_New(&definition, self.ptr()); });
}

}  // namespace fastmove::bare
