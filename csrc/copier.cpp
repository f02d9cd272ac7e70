#include "copier.h"

#include <algorithm>
#include <atomic>

#include "cuda/handles.h"
#include "kernel.h"

namespace fastmove {
namespace {

// A call of the driver takes a few microseconds, in which the bus moves about this much. A larger
// copy is better left to the copy engines, which take no multiprocessor from the caller's work.
constexpr size_t kSmallBytes = size_t{256} << 10;
// The driver's queue is finite, and the host blocks once it is full.
constexpr ptrdiff_t kMostSingles = 512;
constexpr ptrdiff_t kLeastInLaunch = 4;
constexpr size_t kRowBytes = kSmallBytes;  // one block copies a row, so a long copy gets several
constexpr size_t kLeastTableBytes = size_t{256} << 10;

std::atomic<size_t> batches{0}, refused{0}, singles{0};
std::mutex refusal_mutex;
std::string& refusal = *new std::string;  // never destroyed: a daemon thread may outlast exit

// Moves those that are better off as single copies to the front, and returns their end.
Copy* partition_singles(Copy* first, Copy* last) {
  Copy* end = std::partition(first, last, [](const Copy& copy) { return copy.size > kSmallBytes; });
  if (end - first <= kMostSingles) return end;
  std::nth_element(first, first + kMostSingles, end,
                   [](const Copy& a, const Copy& b) { return a.size > b.size; });
  return first + kMostSingles;
}

void queue_singles(const Copy* first, const Copy* last, Direction direction,
                   cuda::StreamHandle stream) {
  for (const Copy* copy = first; copy != last; copy++) {
    auto on_device = reinterpret_cast<cuda::Pointer>(copy->on_device);
    if (direction == Direction::kToHost) {
      FASTMOVE_CUDA(cuMemcpyDtoHAsync, copy->on_host, on_device, copy->size, stream);
    } else {
      FASTMOVE_CUDA(cuMemcpyHtoDAsync, on_device, copy->on_host, copy->size, stream);
    }
  }
  singles += static_cast<size_t>(last - first);
}

}  // namespace

void Copier::queue(std::vector<Copy> copies, Direction direction, int device,
                   cuda::StreamHandle stream, Block::Kind memory) {
  cuda::ContextGuard guard(device);
  Copy *first = copies.data(), *last = first + copies.size();
  Copy* rest = options_.use_kernel ? partition_singles(first, last) : last;
  queue_singles(first, rest, direction, stream);
  if (last - rest >= kLeastInLaunch) {
    std::string problem = why_out_of_reach(device, memory);
    if (problem.empty()) problem = launch(rest, last, direction, device, stream);
    if (problem.empty()) {
      batches++;
      return;
    }
    // Single copies either work, or name the real fault.
    refused++;
    std::lock_guard lock(refusal_mutex);
    refusal = problem;
  }
  queue_singles(rest, last, direction, stream);
}

// Returns "", or else why nothing was queued.
std::string Copier::launch(const Copy* first, const Copy* last, Direction direction, int device,
                           cuda::StreamHandle stream) {
  size_t count = 0;
  for (const Copy* copy = first; copy != last; copy++) count += (copy->size - 1) / kRowBytes + 1;
  auto [table, memory] = reserve_rows(count, device);
  if (std::string problem = why_out_of_reach(device, memory); !problem.empty()) return problem;

  cuda::Row* row = table;
  for (const Copy* copy = first; copy != last; copy++) {
    char *to = copy->on_host, *from = copy->on_device;
    if (direction == Direction::kToDevice) std::swap(to, from);
    for (size_t done = 0; done < copy->size; done += kRowBytes) {
      *row++ = {to + done, from + done, std::min(kRowBytes, copy->size - done)};
    }
  }
  return launch_kernel(table, count, device, stream, options_);
}

// The memory is said to be pageable if there is none.
std::pair<cuda::Row*, Block::Kind> Copier::reserve_rows(size_t count, int device) {
  std::lock_guard lock(mutex_);
  if (count > free_rows_) {
    size_t size = kLeastTableBytes;  // a power of two, so that the pool finds it again
    while (size < count * sizeof(cuda::Row)) size *= 2;
    Lease lease = lease_pinned(size, device, options_);
    if (!lease) return {nullptr, Block::Kind::kPageable};
    next_row_ = reinterpret_cast<cuda::Row*>(tables_.emplace_back(std::move(lease)).data());
    free_rows_ = size / sizeof(cuda::Row);
  }
  free_rows_ -= count;
  return {std::exchange(next_row_, next_row_ + count), tables_.back().kind()};
}

void Copier::condemn() {
  for (Lease& table : tables_) table.condemn();
}

CopyCounts copy_counts() { return {batches, refused, singles}; }

std::string latest_refusal() {
  if (cuda::forked_after_use()) return "";  // the lock may be held for good
  std::lock_guard lock(refusal_mutex);
  return refusal;
}

}  // namespace fastmove
