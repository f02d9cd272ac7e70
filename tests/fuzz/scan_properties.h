// What must hold of the scan of any bytes.
#pragma once

#include <algorithm>

#include "scan.h"

inline bool is_sound(const fastmove::Scan& scan, std::string_view pickle) {
  auto inside = [&](std::string_view text) {
    return text.empty() || (text.data() >= pickle.data() &&
                            text.data() + text.size() <= pickle.data() + pickle.size());
  };
  auto are_sizes = [](const std::vector<int64_t>& numbers) {
    return std::all_of(numbers.begin(), numbers.end(), [](int64_t n) { return n >= 0; });
  };
  bool sound = scan.end ? scan.end <= pickle.size() && pickle[scan.end - 1] == '.' : !scan.simple;
  sound &= std::all_of(scan.globals.begin(), scan.globals.end(), inside);
  for (const auto& storage : scan.storages) {
    sound &= inside(storage.type) && inside(storage.key) && inside(storage.location) &&
             storage.count >= 0;
  }
  for (const auto& view : scan.views) {
    sound &= inside(view.type) && inside(view.dtype) && view.size.size() == view.stride.size() &&
             are_sizes(view.size) && are_sizes(view.stride) && view.offset >= 0;
  }
  for (size_t storage : scan.tensor_storages) sound &= storage < scan.storages.size();
  for (size_t view : scan.tensor_views) sound &= view < scan.views.size();
  return sound && scan.tensor_storages.size() == scan.tensor_views.size();
}
