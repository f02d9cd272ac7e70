#include "ring.h"

#include <algorithm>
#include <atomic>

namespace fastmove {
namespace {

// For all transfers together. Each still gets its first slot: waiting for one could deadlock a
// writer and a reader at the two ends of a pipe.
constexpr size_t kBudgetBytes = size_t{192} << 20;
std::atomic<size_t> lent_bytes{0};

}  // namespace

void Slot::mark(int device, cuda::StreamHandle stream) {
  auto fence = fences_.find({device, stream});
  if (fence == fences_.end()) {
    fence = fences_.emplace(std::pair(device, stream), Fence{cuda::Event(device), false}).first;
  }
  fence->second.event.record(stream);
  fence->second.pending = true;
}

void Slot::wait() {
  for (auto& [stream, fence] : fences_) {
    if (fence.pending) fence.event.wait();
    fence.pending = false;
  }
}

Ring::Ring(size_t wanted, int device, const Options& options) {
  size_t free_bytes = kBudgetBytes - std::min(kBudgetBytes, lent_bytes.load());
  wanted = std::max<size_t>(1, std::min(wanted, free_bytes / options.chunk_bytes));
  slots_.reserve(wanted);
  if (device != kHost) {
    for (Lease& lease : lease_many_pinned(wanted, options.chunk_bytes, device, options)) {
      slots_.emplace_back(std::move(lease));
    }
  }
  if (slots_.empty()) {
    while (size() < wanted) slots_.emplace_back(lease_pageable(options.chunk_bytes, options));
  }
  charged_bytes_ = size() * options.chunk_bytes;
  lent_bytes += charged_bytes_;
}

Ring::~Ring() { lent_bytes -= charged_bytes_; }

void Ring::condemn() {
  for (Slot& slot : slots_) slot.lease().condemn();
}

}  // namespace fastmove
