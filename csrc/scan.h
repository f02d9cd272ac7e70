// Reads a checkpoint's pickle without running it, to learn its storages before they are needed.
//
// It also recognises a *simple* pickle: protocol 2, and nothing but dicts, lists, tuples, literals,
// dense tensors, and the plain values that torch allows (sets, Counters, bytes, complex numbers,
// dtypes, sizes and devices), each built in the one way that a pickler builds it. If torch allows
// its globals, its restricted unpickler accepts it, and it is safe to hand to the fast standard
// one. Values may be left below the result, as they are when a part is cut out of a larger pickle.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace fastmove {

// Text points into the scanned bytes. A global is spelled "module\nname".
struct ScannedStorage {
  std::string_view type, key, location;
  int64_t count;
};

struct ScannedView {
  std::string_view type;   // of its storage
  std::string_view dtype;  // empty for the storage's own
  std::vector<int64_t> size, stride;
  int64_t offset;
  bool requires_grad;
};

struct Scan {
  size_t end = 0;  // just past STOP; 0 if the pickle is cut, malformed or nested too deeply
  bool simple = false;
  bool only_calls_rebuild = false;        // _rebuild_tensor_v2 is called, and is never a value
  std::vector<std::string_view> globals;  // distinct, in order; not those of STACK_GLOBAL
  std::vector<ScannedStorage> storages;   // one per key, in order of appearance
  std::vector<ScannedView> views;         // distinct
  // If simple, one entry per call that rebuilds a tensor, in order. Else all that look like one.
  std::vector<size_t> tensor_storages, tensor_views;
};

// Accepts any bytes, in time and memory linear in their number.
// `is_legacy` says that it is from torch's legacy format, whose ids for storages have a sixth item.
Scan scan_pickle(std::string_view pickle, bool is_legacy = false);

}  // namespace fastmove
