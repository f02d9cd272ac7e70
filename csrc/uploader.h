// Uploads that arrive one at a time, as under an unpickler that fastmove does not drive.
#pragma once

#include <optional>
#include <set>

#include "ring.h"

namespace fastmove {

// Each upload is queued on the caller's own stream, so code that reads the tensor next sees its
// values without a host wait. Used by one thread at a time.
class Uploader {
 public:
  explicit Uploader(const Options& options) : options_(options) {}
  ~Uploader();

  // `from` is staged before this returns. `size` is at most one chunk.
  void push(int device, cuda::StreamHandle stream, char* to, const char* from, size_t size);
  // Waits for every upload, and returns the ring to the pool.
  void finish();

 private:
  using Streams = std::set<std::pair<int, cuda::StreamHandle>>;

  void close_slot();
  void abandon() noexcept;

  Options options_;
  std::optional<Ring> ring_;
  size_t slot_ = 0;
  size_t used_bytes_ = 0;
  Streams slot_streams_;  // those that read the current slot
  Streams all_streams_;
};

}  // namespace fastmove
