#pragma once

#include <cstddef>

namespace fastmove {

// Tuning. Results never depend on it.
struct Options {
  size_t chunk_bytes = size_t{4} << 20;
  size_t threads = 1;  // the caller's included
  bool batch_call = true;
  bool huge_pages = true;
};

}  // namespace fastmove
