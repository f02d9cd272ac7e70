// Allocating tensors through torch's stable C interface.
#include <map>
#include <tuple>
#include <utility>

#include "bare.h"
#include "shim.h"

namespace fastmove::bare {
namespace {

// An unfilled tensor of exactly this class, like a contiguous model, and its address. Null if torch
// has no memory for it, or a dispatch mode has made it of another class.
//
// aoti_torch_empty_strided would be quicker, but on the CPU it goes around torch's dispatcher. A
// dispatch mode would not see the tensor, nor would deterministic mode fill it.
py::object another(Handle model, py::handle cls, void** address) {
  int64_t rank = 0, *sizes = nullptr;
  Handle handle = nullptr;
  if (shim()->aoti_torch_get_dim(model, &rank) || shim()->aoti_torch_get_sizes(model, &sizes) ||
      shim()->aoti_torch_aten_new_empty(model, sizes, rank, nullptr, nullptr, nullptr, 0, nullptr,
                                        &handle)) {
    return {};
  }
  OwnedHandle owned(handle);
  void* wrapped = nullptr;
  if (shim()->aoti_torch_get_data_ptr(handle, address) ||
      shim()->torch_tensor_to_pyobject(handle, cls.ptr(), &wrapped)) {
    return {};
  }
  auto tensor = py::reinterpret_steal<py::object>(static_cast<PyObject*>(wrapped));
  return type_of(tensor).is(cls) ? tensor : py::object();
}

// A tensor for each storage, and their addresses. `views`, `sizes` and `locations` are columns, and
// storages that agree in all three are of one kind.
//
// `make(index)` gives a tensor, and the class for the others of its kind, or None if it has to make
// those too. It also gets the storages for which torch fails here, and so raises torch's own error.
py::tuple allocate(const py::list& views, const py::list& sizes, const py::list& locations,
                   py::handle make) {
  struct Kind {
    bool is_new = true;
    py::object cls;
    OwnedHandle model;
  };
  std::map<std::tuple<Py_ssize_t, Py_ssize_t, PyObject*>, Kind> kinds;
  py::object data_ptr = py::str("data_ptr");
  py::list owners, addresses;
  for (size_t i = 0; i < sizes.size(); i++) {
    py::object view = views[i], size = sizes[i], location = locations[i];
    Py_ssize_t view_number = view.is_none() ? -1 : view.cast<Py_ssize_t>();
    Kind& kind = kinds[{view_number, size.cast<Py_ssize_t>(), location.ptr()}];
    if (kind.model) {
      void* address = nullptr;
      if (py::object owner = another(kind.model.get(), kind.cls, &address)) {
        owners.append(owner);
        addresses.append(reinterpret_cast<uintptr_t>(address));
        continue;
      }
      PyErr_Clear();
      kind.model.reset();
    }
    py::object made = call(make, py::int_(i));
    py::handle owner = item(made, 0), cls = item(made, 1);
    owners.append(owner);
    addresses.append(call_method(owner, data_ptr));
    if (std::exchange(kind.is_new, false) && !cls.is_none()) {
      kind.cls = py::reinterpret_borrow<py::object>(cls);
      kind.model = handle_of(owner);
    }
  }
  return tuple_of(owners, addresses);
}

}  // namespace

void bind_allocating(py::module_& module) {
  module.def("has_shim", [] { return shim().has_value(); });
  module.def("allocate", &allocate);
}

}  // namespace fastmove::bare
