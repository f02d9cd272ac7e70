// Where a transfer's bytes go to or come from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace fastmove {

class EndOfData : public std::runtime_error {
 public:
  explicit EndOfData(uint64_t at) : std::runtime_error("the data ended early"), offset(at) {}
  uint64_t offset;
};

class Medium {
 public:
  virtual ~Medium() = default;

  // Offsets are addresses, so bytes need no staging on their way.
  virtual bool is_memory() const { return false; }
  // Only the calling thread may use it, and in the order of the pieces.
  virtual bool is_sequential() const { return false; }

  // A hint that this range is about to be written.
  virtual void reserve(uint64_t, uint64_t) {}
  // After a failure: gives back what was reserved and not written.
  virtual void unreserve() noexcept {}
  virtual void write(uint64_t offset, const char* data, size_t size) = 0;
  virtual void read(uint64_t offset, char* data, size_t size) = 0;  // all, or EndOfData
};

class Memory final : public Medium {
 public:
  bool is_memory() const override { return true; }
  void write(uint64_t offset, const char* data, size_t size) override;
  void read(uint64_t offset, char* data, size_t size) override;
};

// A regular file that is not in append mode. The descriptor is borrowed and its position unused.
class File final : public Medium {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  void reserve(uint64_t offset, uint64_t size) override;
  void unreserve() noexcept override;
  void write(uint64_t offset, const char* data, size_t size) override;
  void read(uint64_t offset, char* data, size_t size) override;

 private:
  int descriptor_;
  bool reserved_ = false;
};

}  // namespace fastmove
