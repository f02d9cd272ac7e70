// Host buffers that are kept between calls, because pinning memory costs several times more than
// copying through it. All functions are thread-safe. A forked child starts with an empty pool.
#pragma once

#include <cstddef>
#include <utility>

#include "options.h"
#include "plan.h"

namespace fastmove {

struct Block {
  enum class Kind { kPageable, kRegistered, kDriverAllocated };
  char* data = nullptr;
  size_t size = 0;
  Kind kind = Kind::kPageable;
  int device = kHost;  // whose context pinned it; every device may use it
  unsigned generation = 0;
  bool condemned = false;
};

// Returns its block to the pool when destroyed; the holder must have waited for its copies.
class Lease {
 public:
  Lease() = default;
  explicit Lease(Block block) : block_(block) {}
  Lease(Lease&& other) noexcept : block_(std::exchange(other.block_, {})) {}
  Lease& operator=(Lease&& other) noexcept {
    std::swap(block_, other.block_);
    return *this;
  }
  ~Lease();

  explicit operator bool() const { return block_.data != nullptr; }
  char* data() const { return block_.data; }
  bool pinned() const { return block_.kind != Block::Kind::kPageable; }
  // For a block whose copies could not be waited for: it is never lent again.
  void condemn() { block_.condemned = true; }

 private:
  Block block_;
};

// Registers fresh pages, or failing that asks the driver for memory. Empty if both fail.
Lease lease_pinned(size_t size, int device, const Options& options);
Lease lease_pageable(size_t size, const Options& options);

// Frees every idle block. Unpinning may stall a device, so otherwise only a pool miss frees any.
void empty_pool();

struct PoolUsage {
  size_t pinned_bytes = 0;  // lent and idle
  size_t pinned_peak_bytes = 0;
  size_t pageable_bytes = 0;
};
PoolUsage pool_usage();

}  // namespace fastmove
