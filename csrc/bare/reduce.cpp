// Describing bare tensors and entering them in a table, while a pickler runs.
//
// All of it works on every version of torch, through the ordinary getters. With the stable C calls,
// a view that was seen before is recognised without five of those.
#include <algorithm>
#include <array>

#include "bare.h"
#include "shim.h"

namespace fastmove::bare {
namespace {

// As in fastmove/tensors/views.py. They are stored in pickles, so they never change.
constexpr long kRequiresGrad = 1, kParameter = 8;

struct Names {
  py::handle dtype = name("dtype"), dict = name("__dict__"), hooks = name("_backward_hooks"),
             accumulation_hooks = name("_post_accumulate_grad_hooks"), is_cpu = name("is_cpu"),
             is_cuda = name("is_cuda"), has_names = name("has_names"),
             requires_grad = name("requires_grad"), storage = name("untyped_storage"),
             stride = name("stride"), offset = name("storage_offset"), nbytes = name("nbytes"),
             device = name("device"), tensor = name("tensor");
};
const Names* names;

// A pickler's memo keeps these tuples until the dump ends. Thousands of survivors would set off a
// full collection, which takes longer than the dump, and no cycle can pass through them.
py::object untracked(py::object tuple) {
  PyObject_GC_UnTrack(tuple.ptr());
  return tuple;
}

bool has_extras(py::handle tensor) {
  return is_true(get(tensor, names->dict)) || is_true(get(tensor, names->hooks)) ||
         is_true(get(tensor, names->accumulation_hooks));
}

bool is_negated_or_named(py::handle state, py::handle tensor) {
  py::handle has_names = item(state, 2), signs = item(state, 6);
  return is_true(call(signs, tensor)) ||
         (is_true(has_names) && is_true(call_method(tensor, names->has_names)));
}

long flags_of(py::handle tensor, py::handle plain_class) {
  long flags = is_true(get(tensor, names->requires_grad)) ? kRequiresGrad : 0;
  return type_of(tensor).is(plain_class) ? flags : flags | kParameter;
}

// `describe_in_python` of pickling/rules/tensors.py. It asks the same getters in the same order.
py::object describe_by_getters(py::handle state, py::handle tensor) {
  py::handle plain_class = item(state, 0), dtypes = item(state, 1), shape_of = item(state, 5);
  py::object dtype = get(tensor, names->dtype);
  if (!checked(PySet_Contains(dtypes.ptr(), dtype.ptr())) || has_extras(tensor) ||
      !(is_true(get(tensor, names->is_cpu)) || is_true(get(tensor, names->is_cuda))) ||
      is_negated_or_named(state, tensor)) {
    return py::none();
  }
  long flags = flags_of(tensor, plain_class);
  try {
    py::object storage = call_method(tensor, names->storage);  // sparse tensors have none
    py::object shape = call(shape_of, tensor);                 // and nested ones have no shape
    py::object stride = call_method(tensor, names->stride);
    py::object offset = call_method(tensor, names->offset);
    return tuple_of(storage, tuple_of(dtype, shape, stride, offset, py::int_(flags)));
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return py::none();
  }
}

// All that a description follows from, and the type of the device, as bytes. Null if the shim
// cannot say, as for a nested tensor.
py::object key_of(py::handle tensor, py::handle plain_class) {
  constexpr int64_t kMostDimensions = 8;
  OwnedHandle owned = handle_of(tensor);
  Handle handle = owned.get();
  int32_t dtype = 0, device_type = 0;
  int64_t rank = 0, offset = 0, *sizes = nullptr, *strides = nullptr;
  if (!handle || shim()->aoti_torch_get_dtype(handle, &dtype) ||
      shim()->aoti_torch_get_device_type(handle, &device_type) ||
      shim()->aoti_torch_get_dim(handle, &rank) || rank > kMostDimensions ||
      shim()->aoti_torch_get_sizes(handle, &sizes) ||
      shim()->aoti_torch_get_strides(handle, &strides) ||
      shim()->aoti_torch_get_storage_offset(handle, &offset)) {
    return {};
  }
  std::array<int64_t, 4 + 2 * kMostDimensions> key{dtype, device_type, offset};
  int64_t* end = std::copy_n(strides, rank, std::copy_n(sizes, rank, &key[4]));
  key[3] = flags_of(tensor, plain_class);
  return py::bytes(reinterpret_cast<char*>(key.data()), (end - key.data()) * sizeof(int64_t));
}

// The same result, with the description of an earlier tensor if that had the same key.
py::object describe(py::handle state, py::handle tensor) {
  constexpr Py_ssize_t kMostKnown = 1024;
  py::handle plain_class = item(state, 0), has_mode = item(state, 3), known = item(state, 4);
  // A torch function mode has to see the getters, and may change their answers.
  bool may_recall = shim() && !is_true(call(has_mode, tensor));
  py::object key = may_recall ? key_of(tensor, plain_class) : py::object();
  if (py::object description = key ? find(known, key) : py::object()) {
    if (has_extras(tensor) || is_negated_or_named(state, tensor)) return py::none();
    try {
      return tuple_of(call_method(tensor, names->storage), description);
    } catch (py::error_already_set& error) {
      if (!error.matches(PyExc_RuntimeError)) throw;
      return py::none();
    }
  }
  py::object described = describe_by_getters(state, tensor);
  // A getter in Python lets other threads run, and one may have changed the tensor since its key
  // was made.
  if (py::object now = key && !described.is_none() ? key_of(tensor, plain_class) : py::object();
      now && now.equal(key)) {
    if (PyDict_Size(known.ptr()) >= kMostKnown) PyDict_Clear(known.ptr());
    checked(PyDict_SetItem(known.ptr(), key.ptr(), item(described, 1).ptr()));
  }
  return described;
}

// `Splitter.tensor`, for a tensor whose view is in the table and fits its storage. Otherwise None.
py::object add_row(py::handle state, py::handle described) {
  py::handle views = item(state, 0), numbers = item(state, 1), tensor_views = item(state, 2),
             tensor_storages = item(state, 3), tensor_number = item(state, 4);
  py::handle storage = item(described, 0);
  py::object known = find(views, item(described, 1));
  if (!known || compare(item(known, 1), Py_GT, call_method(storage, names->nbytes))) {
    return py::none();
  }
  py::int_ row(PyList_GET_SIZE(tensor_views.ptr())), next(PyDict_Size(numbers.ptr()));
  PyObject* number = PyDict_SetDefault(numbers.ptr(), storage.ptr(), next.ptr());
  if (!number) throw py::error_already_set();
  checked(PyList_Append(tensor_storages.ptr(), number));
  checked(PyList_Append(tensor_views.ptr(), item(known, 0).ptr()));
  return tuple_of(tensor_number, untracked(tuple_of(row)));
}

// `TorchSplitter.tensor`, for a tensor that differs from an earlier one only in its storage's key.
// Otherwise None.
py::object add_key(py::handle state, py::handle described) {
  py::handle precedents = item(state, 0), numbers = item(state, 1), sizes = item(state, 2),
             ids = item(state, 3), rebuild_tensor = item(state, 4),
             rebuild_parameter = item(state, 5), call_class = item(state, 6);
  py::handle storage = item(described, 0), description = item(described, 1);
  py::object precedent = find(precedents, description);
  if (!precedent || find(numbers, storage)) return py::none();
  py::handle size = item(precedent, 0), id = item(precedent, 2), rest = item(precedent, 3);
  if (compare(call_method(storage, names->nbytes), Py_NE, size) ||
      compare(get(storage, names->device), Py_NE, item(precedent, 1))) {
    return py::none();
  }
  Py_ssize_t number = PyList_GET_SIZE(sizes.ptr());
  py::object own_id = untracked(tuple_of(item(id, 0), item(id, 1), py::str(std::to_string(number)),
                                         item(id, 3), item(id, 4)));
  checked(PyDict_SetItem(numbers.ptr(), storage.ptr(), py::int_(number).ptr()));
  checked(PyList_Append(sizes.ptr(), size.ptr()));
  checked(PyDict_SetItem(ids.ptr(), storage.ptr(), own_id.ptr()));

  py::handle offset = item(rest, 0), shape = item(rest, 1), stride = item(rest, 2),
             own_grad = item(rest, 3), hooks = item(rest, 4);
  long flags = PyLong_AsLong(item(description, 4).ptr());
  if (flags & kParameter) {
    py::object data =
        call(call_class, rebuild_tensor, storage, offset, shape, stride, own_grad, hooks);
    py::bool_ requires_grad(flags & kRequiresGrad);
    return tuple_of(rebuild_parameter, untracked(tuple_of(data, requires_grad, py::none())));
  }
  return tuple_of(rebuild_tensor,
                  untracked(tuple_of(storage, offset, shape, stride, own_grad, hooks)));
}

// The `reducer_override` of pickling/pickler.py, for a bare tensor whose class it has met before.
py::object reduce(py::handle state, py::handle object) {
  py::handle in_python = item(state, 0), rules = item(state, 1), bare_rules = item(state, 2),
             describer = item(state, 3), context = item(state, 4), shortcut = item(state, 5);
  py::object rule = find(rules, type_of(object));
  if (!rule || !checked(PySequence_Contains(bare_rules.ptr(), rule.ptr()))) {
    return call(in_python, object);
  }
  py::object described = call(describer, object);
  if (described.is_none()) return call(in_python, object);
  if (!shortcut.is_none()) {
    py::object reduced = call(shortcut, described);
    if (!reduced.is_none()) return reduced;
  }
  return call_method(context, names->tensor, item(described, 0), item(described, 1));
}

// The `persistent_id` of TorchSplitter, for a storage that already has its id.
py::object identify(py::handle state, py::handle object) {
  py::handle in_python = item(state, 0), storage_class = item(state, 1), ids = item(state, 2);
  py::object id = type_of(object).is(storage_class) ? find(ids, object) : py::object();
  return id ? id : call(in_python, object);
}

}  // namespace

void bind_reducing(py::module_& module) {
  using Any = py::handle;
  using Dict = py::dict;
  using List = py::list;
  names = new Names;
  module.def("describer", &closure<describe, Any, py::frozenset, Any, Any, Dict, Any, Any>);
  module.def("row_adder", &closure<add_row, Dict, Dict, List, List, Any>);
  module.def("key_adder", &closure<add_key, Dict, Dict, List, Dict, Any, Any, Any>);
  module.def("reducer", &closure<reduce, Any, Dict, py::tuple, Any, Any, Any>);
  module.def("identifier", &closure<identify, Any, Any, Dict>);
}

}  // namespace fastmove::bare
