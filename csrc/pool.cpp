#include "pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <new>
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

Pool* make_pool();
Pool* pool = make_pool();

Pool* make_pool() {
  pthread_atfork(nullptr, nullptr, [] {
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
char* map_pages(size_t size, const Options& options) {
  size_t slack = size >= kHugePageBytes ? kHugePageBytes : 0;
  void* mapped =
      mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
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

void free_block(const Block& block) {
  bool unpinned = true;
  if (is_pinned(block)) {
    try {
      cuda::ContextGuard guard(block.device);
      unpinned = (block.kind == Block::Kind::kRegistered
                      ? cuda::driver().cuMemHostUnregister(block.data)
                      : cuda::driver().cuMemFreeHost(block.data)) == cuda::kSuccess;
    } catch (const cuda::Error&) {
      unpinned = false;
    }
  }
  // Pages that the driver still knows must not be handed to anyone else.
  if (unpinned && block.kind != Block::Kind::kDriverAllocated) munmap(block.data, block.size);
  std::lock_guard lock(pool->mutex);
  if (!unpinned) return pool->idle.push_back(block);
  (is_pinned(block) ? pool->usage.pinned_bytes : pool->usage.pageable_bytes) -= block.size;
}

// The newest idle block that wastes at most 4%. A miss trims the idle blocks of that kind to
// twice the largest, so that objects of ever new sizes do not pile up.
Lease reuse(size_t size, bool pinned) {
  std::vector<Block> surplus;
  {
    std::lock_guard lock(pool->mutex);
    std::vector<Block>& idle = pool->idle;
    size_t idle_bytes = 0;
    size_t largest = size;
    for (auto block = idle.end(); block != idle.begin();) {
      if (is_pinned(*--block) != pinned) continue;
      if (!block->condemned && block->size >= size && block->size - size <= size / 25) {
        Lease lease(*block);
        idle.erase(block);
        return lease;
      }
      idle_bytes += block->size;
      largest = std::max(largest, block->size);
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
  return {};
}

Lease adopt(Block block) {
  std::lock_guard lock(pool->mutex);
  PoolUsage& usage = pool->usage;
  (is_pinned(block) ? usage.pinned_bytes : usage.pageable_bytes) += block.size;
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

}  // namespace

Lease::~Lease() {
  if (!block_.data || block_.generation != pool->generation) return;
  if (!pinned() && block_.size >= kLazyFreeBytes) {
    madvise(block_.data, block_.size, MADV_FREE);  // the kernel may take it back under pressure
  }
  std::lock_guard lock(pool->mutex);
  pool->idle.push_back(block_);
}

Lease lease_pinned(size_t size, int device, const Options& options) {
  size = round_up(std::max<size_t>(size, 1), kGranuleBytes);
  cuda::ContextGuard guard(device);
  if (Lease lease = reuse(size, true)) return lease;

  char* data = map_pages(size, options);
  madvise(data, size, MADV_DONTFORK);  // fork would copy pinned pages at once
  prefault_in_parallel(data, size, options);
  if (cuda::driver().cuMemHostRegister(data, size, cuda::kHostPortable) == cuda::kSuccess) {
    return adopt({data, size, Block::Kind::kRegistered, device});
  }
  munmap(data, size);
  void* allocated = nullptr;
  if (cuda::driver().cuMemHostAlloc(&allocated, size, cuda::kHostPortable) == cuda::kSuccess) {
    return adopt({static_cast<char*>(allocated), size, Block::Kind::kDriverAllocated, device});
  }
  return {};
}

Lease lease_pageable(size_t size, const Options& options) {
  size = round_up(std::max<size_t>(size, 1), kGranuleBytes);
  if (Lease lease = reuse(size, false)) return lease;
  return adopt({map_pages(size, options), size});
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
