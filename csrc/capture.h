// A copy of device memory as it is at one point of the caller's streams, made without a host wait.
#pragma once

#include <vector>

#include "copier.h"
#include "cuda/handles.h"
#include "pool.h"

namespace fastmove {

class Capture {
 public:
  // Queues the copy of device pieces to their offsets in one pinned block of `size` bytes. If
  // nothing can be pinned, data() is null. The caller's streams are held back until all are done
  // but the last `deferred`, which are copied afterwards and may not change until hold_back().
  // The block is from the pool, or else the start of `into`, which must outlive the capture.
  Capture(const std::vector<Piece>& pieces, size_t size, const cuda::CallerStreams& streams,
          const Options& options, size_t deferred = 0, Mapping* into = nullptr);
  ~Capture();

  char* data() const { return lease_.data(); }
  size_t contiguous_from(size_t offset) const { return lease_.contiguous_from(offset); }
  bool pass_to_children() { return lease_.pass_to_children(); }
  // Later work on these streams starts after the whole copy.
  void hold_back(const cuda::CallerStreams& streams) const;
  // Thread-safe. The pieces must stay allocated until this or the destructor has returned.
  void wait() const;
  // Copies from those offsets of the complete block to device pieces, after the work that is queued
  // on the caller's streams, and waits for that. Thread-safe.
  void upload(const std::vector<Piece>& pieces, const cuda::CallerStreams& streams,
              const Options& options);

 private:
  std::vector<Copy> copies_for(const Piece* first, const Piece* last, int device) const;
  bool queue(const Piece* first, const Piece* last, int device);
  void condemn();

  // The streams stay out of the pool, so that no other transfer is queued behind this copy.
  std::map<int, cuda::PrivateStream> own_;
  Lease lease_;
  Copier copier_;
  std::map<int, cuda::Event> copied_;
};

}  // namespace fastmove
