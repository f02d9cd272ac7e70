#include "pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <new>
#include <stdexcept>
#include <vector>

#include "cuda/handles.h"
#include "lanes.h"
#include "pages.h"

namespace fastmove {
namespace {

constexpr size_t kGranuleBytes = size_t{64} << 10;
constexpr size_t kAlwaysKeptBytes = size_t{256} << 20;
constexpr size_t kLazyFreeBytes = size_t{32} << 20;

struct Pool {
  std::mutex mutex;
  std::vector<Block> idle;  // oldest first
  PoolUsage usage;
  unsigned generation = 0;  // counts forks
};

std::atomic<unsigned> forks_made{0};

Pool* make_pool();
Pool* pool = make_pool();

Pool* make_pool() {
  pthread_atfork(
      [] { forks_made++; }, nullptr,
      [] {
        unsigned generation = pool->generation + 1;
        pool = new Pool;  // the old one's lock may be held, and its pinned blocks are not inherited
        pool->generation = generation;
      });
  return new Pool;
}

bool is_pinned(const Block& block) { return block.kind != Block::Kind::kPageable; }

size_t round_up(size_t size, size_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

// Aligned to a huge page, or the first and last stretch could not use one.
char* map_pages(size_t size, const Options& options, int flags = 0) {
  size_t slack = size >= kHugePageBytes ? kHugePageBytes : 0;
  void* mapped = mmap(nullptr, size + slack, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  char* data = static_cast<char*>(mapped);
  if (slack) {
    auto start = reinterpret_cast<uintptr_t>(mapped);
    size_t lead = round_up(start, slack) - start;
    if (lead) munmap(data, lead);
    data += lead;
    munmap(data + size, slack - lead);
  }
  if (options.huge_pages) advise_huge_pages(data, size);
  return data;
}

// Gives the pinning back, last slab first. After a failure the block describes what is left.
bool unpin(Block& block) {
  try {
    cuda::ContextGuard guard(block.device);
    if (block.kind == Block::Kind::kDriverAllocated) {
      return cuda::driver().cuMemFreeHost(block.data) == cuda::kSuccess;
    }
    for (auto& ends = block.slab_ends; !ends.empty(); ends.pop_back()) {
      size_t start = ends.size() > 1 ? ends[ends.size() - 2] : 0;
      if (cuda::driver().cuMemHostUnregister(block.data + start) != cuda::kSuccess) return false;
    }
    return true;
  } catch (const cuda::Error&) {
    return false;
  }
}

void free_block(Block block) {
  bool unpinned = !is_pinned(block) || unpin(block);
  // Pages that the driver still knows must not be handed to anyone else.
  if (unpinned && block.kind != Block::Kind::kDriverAllocated) munmap(block.data, block.mapped);
  std::lock_guard lock(pool->mutex);
  block.condemned = true;
  if (!unpinned) return pool->idle.push_back(block);
  (is_pinned(block) ? pool->usage.pinned_bytes : pool->usage.pageable_bytes) -= block.size;
}

// The newest idle block that wastes at most 4%, apart from the rounding of a growing one.
Lease reuse(size_t size, bool pinned, bool in_slabs) {
  std::lock_guard lock(pool->mutex);
  std::vector<Block>& idle = pool->idle;
  for (auto block = idle.end(); block != idle.begin();) {
    if (is_pinned(*--block) == pinned && !block->condemned && block->size >= size &&
        block->size - size <= size / 25 + (in_slabs ? kGranuleBytes : 0) &&
        (in_slabs || block->slab_ends.size() <= 1)) {
      Lease lease(*block);
      idle.erase(block);
      return lease;
    }
  }
  return {};
}

// Takes out the newest idle pinned block that is a little too small.
std::optional<Block> take_outgrown(size_t size) {
  std::lock_guard lock(pool->mutex);
  std::vector<Block>& idle = pool->idle;
  for (auto block = idle.end(); block != idle.begin();) {
    if (is_pinned(*--block) && block->size < size && block->size >= size - size / 4) {
      Block taken = *block;
      idle.erase(block);
      return taken;
    }
  }
  return {};
}

// Before a new block: trims the idle ones of its kind to twice the largest, so that objects of
// ever new sizes do not pile up.
void make_room(size_t size, bool pinned) {
  std::vector<Block> surplus;
  {
    std::lock_guard lock(pool->mutex);
    std::vector<Block>& idle = pool->idle;
    size_t idle_bytes = 0;
    size_t largest = size;
    for (const Block& block : idle) {
      if (is_pinned(block) != pinned) continue;
      idle_bytes += block.size;
      largest = std::max(largest, block.size);
    }
    size_t limit = std::max(kAlwaysKeptBytes, 2 * largest);
    for (auto block = idle.begin(); block != idle.end() && idle_bytes + size > limit;) {
      if (is_pinned(*block) != pinned) {
        ++block;
        continue;
      }
      idle_bytes -= block->size;
      surplus.push_back(*block);
      block = idle.erase(block);
    }
  }
  for (const Block& block : surplus) free_block(block);
}

// `counted` is how much of the block the usage has already.
Lease adopt(Block block, size_t counted = 0) {
  std::lock_guard lock(pool->mutex);
  PoolUsage& usage = pool->usage;
  (is_pinned(block) ? usage.pinned_bytes : usage.pageable_bytes) += block.size - counted;
  usage.pinned_peak_bytes = std::max(usage.pinned_peak_bytes, usage.pinned_bytes);
  block.generation = pool->generation;
  return Lease(block);
}

// The driver would fault the pages in on one thread.
void prefault_in_parallel(char* data, size_t size, const Options& options) {
  constexpr size_t kStepBytes = 8 * kHugePageBytes;
  size_t steps = (size + kStepBytes - 1) / kStepBytes;
  Tickets tickets(steps);
  run_lanes(std::min(options.threads, steps), tickets, [&](size_t) {
    while (auto step = tickets.take()) {
      size_t start = *step * kStepBytes;
      prefault(data + start, std::min(kStepBytes, size - start));
    }
  });
}

// Registers the block's pages up to `size`. On failure the slabs that were taken stay listed.
bool extend(Block& block, size_t size, const Options& options) {
  prefault_in_parallel(block.data + block.size, size - block.size, options);
  for (size_t start = block.size; start < size; start = block.slab_ends.back()) {
    size_t part = std::min(options.slab_bytes, size - start);
    if (cuda::driver().cuMemHostRegister(block.data + start, part, cuda::kHostPortable))
      return false;
    block.slab_ends.push_back(start + part);
  }
  block.size = size;
  return true;
}

Lease pin_afresh(size_t size, size_t mapped, int device, const Options& options) {
  make_room(size, true);
  if (cuda::device_has(device, cuda::kDeviceCanRegister)) {
    Block block{map_pages(mapped, options, MAP_NORESERVE), 0, Block::Kind::kRegistered, device};
    block.mapped = mapped;
    madvise(block.data, mapped, MADV_DONTFORK);  // fork would copy pinned pages at once
    if (extend(block, size, options)) return adopt(block);
    free_block(block);
  }
  void* allocated = nullptr;
  if (cuda::driver().cuMemHostAlloc(&allocated, size, cuda::kHostPortable) == cuda::kSuccess) {
    return adopt({static_cast<char*>(allocated), size, Block::Kind::kDriverAllocated, device});
  }
  return {};
}

}  // namespace

size_t Lease::contiguous_from(size_t offset) const {
  auto end = std::upper_bound(block_.slab_ends.begin(), block_.slab_ends.end(), offset);
  return (end == block_.slab_ends.end() ? std::max(block_.size, offset) : *end) - offset;
}

bool Lease::pass_to_children() {
  if (block_.kind != Block::Kind::kRegistered) return !pinned();
  if (!forks_before_) forks_before_ = forks_made;
  return madvise(block_.data, block_.mapped, MADV_DOFORK) == 0;
}

Lease::~Lease() {
  if (!block_.data || !block_.pooled || block_.generation != pool->generation) return;
  if (forks_before_) {
    madvise(block_.data, block_.mapped, MADV_DONTFORK);
    // Older kernels share the pages with the child, and a write then parts them from the device.
    block_.condemned |= *forks_before_ != forks_made;
  }
  if (!pinned() && block_.size >= kLazyFreeBytes) {
    madvise(block_.data, block_.size, MADV_FREE);  // the kernel may take it back under pressure
  }
  std::lock_guard lock(pool->mutex);
  pool->idle.push_back(block_);
}

Lease lease_pinned(size_t size, int device, const Options& options) {
  size = round_up(std::max<size_t>(size, 1), kGranuleBytes);
  cuda::ContextGuard guard(device);
  if (Lease lease = reuse(size, true, false)) return lease;
  Options in_one_slab = options;
  in_one_slab.slab_bytes = size;
  return pin_afresh(size, size, device, in_one_slab);
}

std::vector<Lease> lease_many_pinned(size_t count, size_t size, int device,
                                     const Options& options) {
  cuda::driver();  // throws in a forked child
  std::vector<Lease> leases(count);
  size_t reused = 0;
  while (reused < count && (leases[reused] = reuse(round_up(size, kGranuleBytes), true, false))) {
    reused++;
  }
  Tickets tickets(count - reused);
  run_lanes(std::min(options.threads, count - reused), tickets, [&](size_t) {
    while (auto ticket = tickets.take()) {
      if (!(leases[reused + *ticket] = lease_pinned(size, device, options))) tickets.cancel();
    }
  });
  auto is_empty = [](const Lease& lease) { return !lease; };
  leases.erase(std::remove_if(leases.begin(), leases.end(), is_empty), leases.end());
  return leases;
}

Lease lease_growing(size_t size, int device, const Options& options) {
  size_t roomy = round_up(std::max<size_t>(size + size / 40, 1), kGranuleBytes);
  size = round_up(std::max<size_t>(size, 1), kGranuleBytes);
  cuda::ContextGuard guard(device);
  if (Lease lease = reuse(size, true, true)) return lease;
  if (std::optional<Block> block = take_outgrown(size)) {
    size_t counted = block->size;
    bool fits = !block->condemned && block->device == device && block->mapped >= roomy;
    if (fits && extend(*block, roomy, options)) return adopt(*block, counted);
    free_block(*block);
  }
  return pin_afresh(roomy, 2 * roomy, device, options);
}

Lease lease_pageable(size_t size, const Options& options) {
  size = round_up(std::max<size_t>(size, 1), kGranuleBytes);
  if (Lease lease = reuse(size, false, false)) return lease;
  make_room(size, false);
  Block block{map_pages(size, options), size};
  block.mapped = size;
  return adopt(block);
}

Mapping::Mapping(int descriptor, size_t size, const Options& options) {
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  block_.data = static_cast<char*>(mapped);
  block_.mapped = size;
  block_.pooled = false;
  block_.generation = pool->generation;
  madvise(mapped, size, MADV_DONTFORK);
  if (options.huge_pages) advise_huge_pages(block_.data, size);
}

Mapping::~Mapping() {
  if (block_.generation != pool->generation) return;
  if (block_.slab_ends.empty() || unpin(block_)) munmap(block_.data, block_.mapped);
}

Lease Mapping::pinned(size_t size, int device, const Options& options) {
  size = round_up(std::max<size_t>(size, 1), kGranuleBytes);
  if (size > block_.mapped) throw std::invalid_argument("more is to be pinned than is mapped");
  if (block_.slab_ends.empty()) block_.device = device;
  cuda::ContextGuard guard(block_.device);
  if (!cuda::device_has(device, cuda::kDeviceCanRegister)) return {};
  block_.kind = Block::Kind::kRegistered;
  if (size <= block_.size || extend(block_, size, options)) return Lease(block_);
  block_.size = block_.slab_ends.empty() ? 0 : block_.slab_ends.back();
  return {};
}

void empty_pool() {
  std::vector<Block> idle;
  {
    std::lock_guard lock(pool->mutex);
    idle.swap(pool->idle);
  }
  for (const Block& block : idle) free_block(block);
  std::lock_guard lock(pool->mutex);
  pool->usage.pinned_peak_bytes = pool->usage.pinned_bytes;
}

PoolUsage pool_usage() {
  std::lock_guard lock(pool->mutex);
  return pool->usage;
}

}  // namespace fastmove
