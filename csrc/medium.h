// Where a transfer's bytes go to or come from.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "plan.h"

namespace fastmove {

class EndOfData : public std::runtime_error {
 public:
  explicit EndOfData(uint64_t at) : std::runtime_error("the data ended early"), offset(at) {}
  uint64_t offset;
};

// Direct I/O takes offsets, sizes and addresses that are multiples of this.
constexpr size_t kSectorBytes = 4096;

// A medium that is not memory is written in order, by one thread at a time.
class Medium {
 public:
  virtual ~Medium() = default;

  // Whether its bytes have addresses, and so need no staging on their way.
  virtual bool is_memory() const { return false; }
  virtual bool is_plain_memory() const { return false; }  // and no file lies behind them
  virtual char* address_of(uint64_t offset) const { return reinterpret_cast<char*>(offset); }
  // Called before and after a range is written through its addresses.
  virtual void open_range(uint64_t, size_t) {}
  virtual void close_range(uint64_t, size_t) {}
  // Whether only the calling thread may use it, and only in the order of the pieces.
  virtual bool is_sequential() const { return false; }
  // Whether it bypasses the page cache, and so wants long runs of whole sectors.
  virtual bool is_direct() const { return false; }

  // A direct read leaves nothing in the cache, so the next reader waits for the disk again. Before
  // the pieces are read, this lets the medium go back to the cache where that would be a loss.
  virtual void consider_other_readers(const std::vector<Piece>&) {}
  // A hint that this range is about to be written.
  virtual void reserve(uint64_t, uint64_t) {}
  // After a failure: gives back what was reserved and not written.
  virtual void unreserve() noexcept {}
  virtual void write(uint64_t offset, const char* data, size_t size) = 0;
  virtual void read(uint64_t offset, char* data, size_t size) = 0;  // all, or EndOfData
  // Reads into an aligned buffer with two sectors to spare, and returns where in it the bytes are.
  virtual const char* read_sectors(uint64_t offset, char* buffer, size_t size) {
    read(offset, buffer, size);
    return buffer;
  }
};

class Memory final : public Medium {
 public:
  bool is_memory() const override { return true; }
  bool is_plain_memory() const override { return true; }
  void write(uint64_t offset, const char* data, size_t size) override;
  void read(uint64_t offset, char* data, size_t size) override;
};

// A regular file that is not in append mode. The descriptor is borrowed and its position unused.
class File final : public Medium {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  ~File() override { set_direct(false); }

  // Whether it lies on a kind of file system on which direct I/O reaches a disk of this machine.
  bool is_on_disk() const;
  // Whether a sample of the pieces' pages is in the page cache. For a file that another user owns,
  // the kernel hides the truth and always says yes.
  bool is_cached(const std::vector<Piece>& pieces) const;
  // Bypasses the page cache until the file system refuses that.
  void try_direct() { direct_ = set_direct(true); }

  bool is_direct() const override { return direct_; }
  void consider_other_readers(const std::vector<Piece>& pieces) override;
  void reserve(uint64_t offset, uint64_t size) override;
  void unreserve() noexcept override;
  void write(uint64_t offset, const char* data, size_t size) override;
  void read(uint64_t offset, char* data, size_t size) override;
  const char* read_sectors(uint64_t offset, char* buffer, size_t size) override;

 private:
  bool set_direct(bool wanted) noexcept;
  void stop_direct() noexcept;
  void stop_direct_if_slow(size_t more_bytes);
  bool may_retry(bool was_direct);
  void read_at_least(uint64_t offset, char* data, size_t least, size_t most);

  int descriptor_;
  bool reserved_ = false;
  std::atomic<bool> direct_{false};
  std::atomic<bool> flagged_{false};  // whether the descriptor has O_DIRECT just now
  // Whether direct reads are to stop on a slow disk, when they began, and what they have brought.
  bool is_on_trial_ = false;
  std::once_flag has_begun_;
  std::chrono::steady_clock::time_point began_;
  std::atomic<uint64_t> read_bytes_{0};
};

// Several files that are read in one job. File i starts at the offset i << kFileBits.
class Files final : public Medium {
 public:
  static constexpr int kFileBits = 44;

  explicit Files(std::vector<std::unique_ptr<File>> files) : files_(std::move(files)) {}

  // For each file, its pieces with their offsets in it.
  static std::vector<std::vector<Piece>> split(const std::vector<Piece>& pieces, size_t count);

  bool is_direct() const override;
  void consider_other_readers(const std::vector<Piece>& pieces) override;
  void write(uint64_t offset, const char* data, size_t size) override;
  void read(uint64_t offset, char* data, size_t size) override;
  const char* read_sectors(uint64_t offset, char* buffer, size_t size) override;

 private:
  template <class Call>
  auto in_file(uint64_t offset, Call call);

  std::vector<std::unique_ptr<File>> files_;
};

}  // namespace fastmove
