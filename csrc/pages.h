// Page faults, not copying, bound a transfer into fresh memory. These are hints to the kernel;
// a failure changes nothing but speed.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <thread>
#include <vector>

#include "plan.h"

namespace fastmove {

constexpr size_t kHugePageBytes = size_t{2} << 20;

void advise_huge_pages(char* address, size_t size);

// The same for the host pieces that are about to be filled. Neighbours count as one range, so
// small storages gain too.
void advise_huge_pages(const std::vector<Piece>& pieces);

// Faults a range in with one system call instead of one trap per page.
bool prefault(char* address, size_t size);
// Drops the page tables of the pages that lie wholly within a range of a shared mapping.
void unmap_pages(char* address, size_t size);

// Faults a range in on a thread of its own, while the caller does something else. It neither reads
// nor writes the bytes. Destroying it stops the thread; the range must stay mapped until then.
class Prefaulter {
 public:
  Prefaulter(char* address, size_t size);
  ~Prefaulter();

 private:
  std::atomic<bool> stopped_{false};
  pid_t process_;
  std::unique_ptr<std::thread> thread_;
};

// Gets the C heap ready for many small allocations, for as long as it lives. Each of those would
// otherwise fault in a page by itself, which costs more than the allocation and the copy together.
class HeapWarming {
 public:
  explicit HeapWarming(size_t size);

 private:
  std::unique_ptr<char[]> last_;  // keeps malloc from giving the rest back
};

}  // namespace fastmove
