#include "pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

namespace fastmove {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack

uintptr_t page_bytes() {
  static const auto size = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  return size;
}

bool advise(uintptr_t begin, uintptr_t end, int advice) {
  begin -= begin % page_bytes();
  return madvise(reinterpret_cast<void*>(begin), end - begin, advice) == 0;
}

}  // namespace

void advise_huge_pages(char* address, size_t size) {
  auto begin = reinterpret_cast<uintptr_t>(address);
  if (size >= kHugePageBytes) advise(begin, begin + size, MADV_HUGEPAGE);
}

void advise_huge_pages(const std::vector<Piece>& pieces) {
  std::vector<std::pair<char*, char*>> ranges;
  for (const Piece& piece : pieces) {
    if (piece.device == kHost && piece.size >= 16 * page_bytes()) {
      ranges.emplace_back(piece.address, piece.address + piece.conversion.converted(piece.size));
    }
  }
  std::sort(ranges.begin(), ranges.end());
  for (size_t i = 0; i < ranges.size();) {
    auto [begin, end] = ranges[i++];
    while (i < ranges.size() && ranges[i].first <= end + 16 * page_bytes()) {
      end = std::max(end, ranges[i++].second);
    }
    advise_huge_pages(begin, static_cast<size_t>(end - begin));
  }
}

bool prefault(char* address, size_t size) {
  auto begin = reinterpret_cast<uintptr_t>(address);
  return advise(begin, begin + size, kPopulateWrite);
}

void unmap_pages(char* address, size_t size) {
  auto begin = reinterpret_cast<uintptr_t>(address), end = begin + size;
  begin += -begin % page_bytes();
  end -= end % page_bytes();
  if (begin < end) advise(begin, end, MADV_DONTNEED);
}

HeapWarming::HeapWarming(size_t size) {
  constexpr size_t kBlockBytes = size_t{120} << 10;  // malloc maps larger ones apart
  std::vector<std::unique_ptr<char[]>> blocks(size / kBlockBytes);
  for (auto& block : blocks) {
    block.reset(new char[kBlockBytes]);
    prefault(block.get(), kBlockBytes);
  }
  last_.reset(new char[kBlockBytes]);
}

Prefaulter::Prefaulter(char* address, size_t size) : process_(getpid()) {
  // In steps, because each call holds a lock that the caller's allocations need.
  constexpr size_t kStepBytes = size_t{256} << 10;
  try {
    thread_ = std::make_unique<std::thread>([=] {
      for (size_t done = 0; done < size && !stopped_; done += kStepBytes) {
        prefault(address + done, std::min(kStepBytes, size - done));
      }
    });
  } catch (const std::system_error&) {
    // The pages are faulted in when they are written.
  }
}

Prefaulter::~Prefaulter() {
  stopped_ = true;
  if (getpid() != process_) static_cast<void>(thread_.release());  // fork has left it behind
  if (thread_) thread_->join();
}

}  // namespace fastmove
