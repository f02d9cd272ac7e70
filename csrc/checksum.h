// zlib's CRC-32, computed by zlib-ng. Its Python package ships no headers, so the Python layer
// finds the two functions and hands over their addresses.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastmove {

struct Crc32 {
  uint32_t (*update)(uint32_t crc, const void* data, size_t size) = nullptr;
  uint32_t (*combine)(uint32_t first, uint32_t second, int64_t second_size) = nullptr;

  explicit operator bool() const { return update != nullptr; }
};

}  // namespace fastmove
