// Host buffers that are kept between calls, because pinning memory costs several times more than
// copying through it. All functions are thread-safe. A forked child starts with an empty pool.
#pragma once

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include "cuda/driver.h"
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
  bool pooled = true;
  size_t mapped = 0;                   // at least `size`; the rest is address space to grow into
  std::vector<size_t> slab_ends = {};  // of its registrations
};

// Returns its block to the pool when destroyed; the holder must have waited for its copies.
class Lease {
 public:
  Lease() = default;
  explicit Lease(Block block) : block_(std::move(block)) {}
  Lease(Lease&& other) noexcept { *this = std::move(other); }
  Lease& operator=(Lease&& other) noexcept {
    std::swap(block_, other.block_);
    std::swap(forks_before_, other.forks_before_);
    return *this;
  }
  ~Lease();

  explicit operator bool() const { return block_.data != nullptr; }
  char* data() const { return block_.data; }
  bool pinned() const { return block_.kind != Block::Kind::kPageable; }
  Block::Kind kind() const { return block_.kind; }
  // How many bytes from this offset on one copy may cover: it may not span two registrations.
  size_t contiguous_from(size_t offset) const;
  // Lets children that are forked during this lease have a copy of the block, which they otherwise
  // do not. False if that is not possible.
  bool pass_to_children();
  // For a block whose copies could not be waited for: it is never lent again.
  void condemn() { block_.condemned = true; }

 private:
  Block block_;
  std::optional<unsigned> forks_before_;  // set if it was passed to children
};

// Registers fresh pages in one piece, or failing that asks the driver for memory. Empty if both
// fail.
Lease lease_pinned(size_t size, int device, const Options& options);
// Up to `count` pinned blocks. New ones are made on several threads: clearing their pages on one
// would take a process's first transfer about as long as its copies do.
std::vector<Lease> lease_many_pinned(size_t count, size_t size, int device, const Options& options);
// Like lease_pinned, for an object that is saved again and again, and may grow. The block has room
// to spare, is registered in slabs, and gains slabs instead of being pinned afresh.
Lease lease_growing(size_t size, int device, const Options& options);
Lease lease_pageable(size_t size, const Options& options);

// A writable, shared mapping of a file in memory. Forked children do not get it.
class Mapping {
 public:
  Mapping(int descriptor, size_t size, const Options& options);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  char* data() const { return block_.data; }
  // Pins the first `size` bytes, which then stay registered. Empty if that fails. The lease owns
  // nothing, and must end before the mapping does.
  Lease pinned(size_t size, int device, const Options& options);

 private:
  Block block_;
};

// Frees every idle block. Unpinning may stall a device, so apart from this, blocks are freed only
// when the pool has none that fits a request.
void empty_pool();

struct PoolUsage {
  size_t pinned_bytes = 0;  // lent and idle
  size_t pinned_peak_bytes = 0;
  size_t pageable_bytes = 0;
};
PoolUsage pool_usage();

}  // namespace fastmove
