// torch's stable C interface, which is looked up at run time. The calls that pass a tensor to and
// from Python exist from torch 2.14 on, and without those the others are of no use here.
#pragma once

#include <dlfcn.h>

#include <memory>
#include <optional>

#include "calls.h"

namespace fastmove::bare {

using Handle = struct OpaqueTensor*;

// From torch/csrc/stable/c/shim.h and torch/csrc/inductor/aoti_torch. Each returns zero on success.
#define FASTMOVE_SHIM(X)                                                                      \
  X(torch_tensor_from_pyobject, void*, Handle*)                                               \
  X(torch_tensor_to_pyobject, Handle, void*, void**)                                          \
  X(aoti_torch_delete_tensor_object, Handle)                                                  \
  X(aoti_torch_aten_new_empty, Handle, const int64_t*, int64_t, int32_t*, int32_t*, int32_t*, \
    int32_t, int32_t*, Handle*)                                                               \
  X(aoti_torch_get_data_ptr, Handle, void**)                                                  \
  X(aoti_torch_get_device_type, Handle, int32_t*)                                             \
  X(aoti_torch_get_dim, Handle, int64_t*)                                                     \
  X(aoti_torch_get_dtype, Handle, int32_t*)                                                   \
  X(aoti_torch_get_sizes, Handle, int64_t**)                                                  \
  X(aoti_torch_get_storage_offset, Handle, int64_t*)                                          \
  X(aoti_torch_get_strides, Handle, int64_t**)

struct Shim {
#define FASTMOVE_DECLARE(function, ...) int32_t (*function)(__VA_ARGS__);
  FASTMOVE_SHIM(FASTMOVE_DECLARE)
};

// Empty if torch lacks one of the calls. It loads nothing, so torch must have been imported.
inline std::optional<Shim> find_shim() {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return std::nullopt;
  Shim found;
#define FASTMOVE_FIND(function, ...)                                                      \
  found.function = reinterpret_cast<decltype(found.function)>(dlsym(library, #function)); \
  if (!found.function) return std::nullopt;
  FASTMOVE_SHIM(FASTMOVE_FIND)
  return found;
}

inline const std::optional<Shim>& shim() {
  static const std::optional<Shim> found = find_shim();
  return found;
}

struct DeleteHandle {
  void operator()(Handle handle) const { shim()->aoti_torch_delete_tensor_object(handle); }
};
using OwnedHandle = std::unique_ptr<OpaqueTensor, DeleteHandle>;

// Null if there is no shim.
inline OwnedHandle handle_of(py::handle tensor) {
  Handle handle = nullptr;
  bool failed = !shim() || shim()->torch_tensor_from_pyobject(tensor.ptr(), &handle);
  return OwnedHandle(failed ? nullptr : handle);
}

}  // namespace fastmove::bare
