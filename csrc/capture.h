// A copy of device memory as it is at one point of the caller's streams, made without a host wait.
#pragma once

#include <vector>

#include "cuda/handles.h"
#include "pool.h"

namespace fastmove {

class Capture {
 public:
  // Queues the copy of device pieces to their offsets in one pinned block of `size` bytes, and
  // holds the caller's streams back until it is done. If nothing can be pinned, data() is null.
  Capture(const std::vector<Piece>& pieces, size_t size, const cuda::CallerStreams& streams,
          const Options& options);
  ~Capture();

  char* data() const { return lease_.data(); }
  // Thread-safe. The pieces must stay allocated until this or the destructor has returned.
  void wait() const;

 private:
  // Kept, so that no other transfer is queued behind this copy.
  std::map<int, cuda::PrivateStream> own_;
  Lease lease_;
  std::vector<cuda::Event> copied_;
};

}  // namespace fastmove
