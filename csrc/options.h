#pragma once

#include <cstddef>
#include <optional>

namespace fastmove {

// Tuning. Results never depend on it.
struct Options {
  size_t chunk_bytes = size_t{4} << 20;
  size_t threads = 1;       // the caller's included
  bool use_kernel = false;  // for small copies, which are otherwise queued one by one
  bool huge_pages = true;
  std::optional<bool> direct_io = std::nullopt;  // unset: where it is likely to win
  size_t slab_bytes = size_t{1} << 30;  // some kernels refuse to register more than 2 GB at once
};

}  // namespace fastmove
