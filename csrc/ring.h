// The bounded set of buffers that one transfer's chunks pass through.
#pragma once

#include <map>
#include <vector>

#include "cuda/handles.h"
#include "pool.h"

namespace fastmove {

// One buffer and the device copies in flight on it. Used by one thread at a time.
class Slot {
 public:
  explicit Slot(Lease lease) : lease_(std::move(lease)) {}

  char* data() const { return lease_.data(); }
  Lease& lease() { return lease_; }

  // Notes that all work now queued on this stream uses the buffer.
  void mark(int device, cuda::StreamHandle stream);
  // Blocks until the marked work is done.
  void wait();

 private:
  struct Fence {
    cuda::Event event;
    bool pending;
  };
  Lease lease_;
  std::map<std::pair<int, cuda::StreamHandle>, Fence> fences_;
};

// Up to `wanted` slots of one chunk each, and always at least one. They are pinned unless `device`
// is kHost. There are fewer when pinning fails or other transfers hold much of the budget, and
// they are pageable when nothing can be pinned.
class Ring {
 public:
  Ring(size_t wanted, int device, const Options& options);
  ~Ring();
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

  size_t size() const { return slots_.size(); }
  Slot& operator[](size_t index) { return slots_[index]; }
  void condemn();

 private:
  std::vector<Slot> slots_;
  size_t charged_bytes_ = 0;
};

}  // namespace fastmove
