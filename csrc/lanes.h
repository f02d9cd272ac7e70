// Running one job on several threads. They last for one call, so no pool of threads has to be
// repaired after fork or stopped at exit.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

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

// Lets lanes prepare items 0, 1, ... count - 1 side by side, and consume them in order: either one
// lane takes each from the `front`, or each awaits its turn. At most `window` are under way.
class Sequence {
 public:
  Sequence(size_t count, size_t window) : count_(count), ready_(window, false) {}

  // The next item to prepare. Nothing if there is none left, or no room and one may not `wait`.
  std::optional<size_t> claim(bool wait);
  void publish(size_t item);
  // The next item to consume. Nothing if there is none left, or it is not ready and one may not
  // wait.
  std::optional<size_t> front(bool wait);
  // For a lane that consumes its own items: waits until it is this one's turn. False if cancelled.
  bool await_turn(size_t item);
  void pop();
  void cancel();

 private:
  std::mutex mutex_;
  std::condition_variable has_room_, has_front_;
  size_t count_, claimed_ = 0;
  std::atomic<size_t> consumed_{0};
  std::vector<bool> ready_;
  bool cancelled_ = false;
};

// Calls work(0) on this thread and work(1) ... work(count - 1) on new ones, or on fewer if the
// system refuses threads. An exception cancels the tickets, and is rethrown once all have ended.
//
// work(0) may call Python, and a greenlet switch there overwrites this thread's stack until it
// switches back. So the tickets, and all that `work` refers to, must be on the heap.
void run_lanes(size_t count, Tickets& tickets, const std::function<void(size_t)>& work);

}  // namespace fastmove
