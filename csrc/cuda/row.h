// Shared with the kernel, which is compiled without any standard header.
#pragma once

namespace fastmove::cuda {

// One copy, as a row of the kernel's table.
struct Row {
  char* to;
  const char* from;
  unsigned long long size;
};

}  // namespace fastmove::cuda
