// The native path for bare tensors: exact Tensors or Parameters, dense, with no attributes.
//
// Each function here does the usual case of a function in Python, on that function's own dicts and
// lists, and leaves every other case to it. tests/pickling/test_native.py holds the two to each
// other. All of them need the GIL, and none links torch.
#pragma once

#include <pybind11/pybind11.h>

namespace fastmove::bare {

void bind_reducing(pybind11::module_& module);
void bind_allocating(pybind11::module_& module);

}  // namespace fastmove::bare
