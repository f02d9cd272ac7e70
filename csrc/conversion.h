// Changing the precision of floats while they are read, with the results that torch gives.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastmove {

enum class Precision : uint8_t { kSingle, kHalf, kBrain };

// The default leaves bytes as they are.
struct Conversion {
  Precision from = Precision::kSingle;
  Precision to = Precision::kSingle;

  explicit operator bool() const { return from != to; }
  size_t from_width() const { return *this ? width_of(from) : 1; }
  size_t to_width() const { return *this ? width_of(to) : 1; }
  // The size of `size` bytes once they are converted.
  size_t converted(size_t size) const { return size / from_width() * to_width(); }

  // `size` counts the source's bytes. Neither address needs to be aligned. Returns whether a finite
  // value has become infinite.
  bool apply(char* target, const char* source, size_t size) const;

 private:
  static size_t width_of(Precision precision) { return precision == Precision::kSingle ? 4 : 2; }
};

}  // namespace fastmove
