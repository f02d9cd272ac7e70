// Running one job on several threads. They last for one call, so no pool of threads has to be
// repaired after fork or stopped at exit.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <optional>

namespace fastmove {

// Hands out 0, 1, ... count - 1, each once, until cancelled.
class Tickets {
 public:
  explicit Tickets(size_t count) : count_(count) {}

  std::optional<size_t> take() {
    size_t ticket = next_++;
    return ticket < count_ && !cancelled() ? std::optional(ticket) : std::nullopt;
  }
  void cancel() { cancelled_ = true; }
  bool cancelled() const { return cancelled_; }

 private:
  size_t count_;
  std::atomic<size_t> next_{0};
  std::atomic<bool> cancelled_{false};
};

// Calls work(0) on this thread and work(1) ... work(count - 1) on new ones, or on fewer if the
// system refuses threads. An exception cancels the tickets, and is rethrown once all have ended.
//
// work(0) may call Python, and a greenlet switch there overwrites this thread's stack until it
// switches back. So the tickets, and all that `work` refers to, must be on the heap.
void run_lanes(size_t count, Tickets& tickets, const std::function<void(size_t)>& work);

}  // namespace fastmove
