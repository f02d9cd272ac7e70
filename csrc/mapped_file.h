// Writing one file from many threads, through a shared mapping.
//
// Calls of `write` hold the file's lock, so they run one at a time. Copies into a mapping do not.
#pragma once

#include <memory>

#include "medium.h"
#include "options.h"

namespace fastmove {

// For a new file that nobody else has open: if it were truncated, a copy would raise SIGBUS. A full
// disk cannot do that, because all blocks are allocated first.
class MappedFile final : public Medium {
 public:
  // Extends the file, which ends at `begin`, to `end`. Null if this is not known to be faster here
  // or cannot be done, as on a full disk. The file is then as it was, for plain writes to try.
  static std::unique_ptr<MappedFile> attempt(int descriptor, uint64_t begin, uint64_t end,
                                             const Options& options);
  ~MappedFile() override;

  bool is_memory() const override { return true; }
  char* address_of(uint64_t offset) const override { return data_ + offset; }
  void open_range(uint64_t offset, size_t size) override;
  void close_range(uint64_t offset, size_t size) override;
  void write(uint64_t offset, const char* data, size_t size) override;
  void read(uint64_t offset, char* data, size_t size) override;

 private:
  MappedFile(int descriptor, char* data, size_t size)
      : file_(descriptor), data_(data), size_(size) {}

  File file_;
  char* data_;
  size_t size_;
};

}  // namespace fastmove
