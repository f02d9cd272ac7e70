#include "lanes.h"

#include <chrono>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace fastmove {

std::optional<size_t> Sequence::claim(bool wait) {
  std::unique_lock lock(mutex_);
  auto is_over = [&] { return cancelled_ || claimed_ == count_; };
  auto has_room = [&] { return claimed_ < consumed_ + ready_.size(); };
  if (wait) has_room_.wait(lock, [&] { return is_over() || has_room(); });
  if (is_over() || !has_room()) return std::nullopt;
  if (claimed_ + 1 == count_) has_room_.notify_all();
  return claimed_++;
}

void Sequence::publish(size_t item) {
  std::lock_guard lock(mutex_);
  ready_[item % ready_.size()] = true;
  if (item == consumed_) has_front_.notify_one();
}

std::optional<size_t> Sequence::front(bool wait) {
  std::unique_lock lock(mutex_);
  auto is_over = [&] { return cancelled_ || consumed_ == count_; };
  auto is_ready = [&]() -> bool { return ready_[consumed_ % ready_.size()]; };
  if (wait) has_front_.wait(lock, [&] { return is_over() || is_ready(); });
  return is_over() || !is_ready() ? std::nullopt : std::optional<size_t>(consumed_);
}

bool Sequence::await_turn(size_t item) {
  // Nothing is written while a lane is being woken, so a short wait is not slept through.
  auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
  while (consumed_ != item && std::chrono::steady_clock::now() < deadline)
    std::this_thread::yield();
  std::unique_lock lock(mutex_);
  has_front_.wait(lock, [&] { return cancelled_ || consumed_ == item; });
  return !cancelled_;
}

void Sequence::pop() {
  std::lock_guard lock(mutex_);
  ready_[consumed_++ % ready_.size()] = false;
  has_room_.notify_one();
  has_front_.notify_all();
}

void Sequence::cancel() {
  std::lock_guard lock(mutex_);
  cancelled_ = true;
  has_room_.notify_all();
  has_front_.notify_all();
}

void run_lanes(size_t count, Tickets& tickets, const std::function<void(size_t)>& work) {
  if (count <= 1) return work(0);
  std::vector<std::exception_ptr> errors(count);
  // By value, so that no lane refers to this stack frame.
  auto guarded = [work, tickets = &tickets, errors = errors.data()](size_t lane) {
    try {
      work(lane);
    } catch (...) {
      errors[lane] = std::current_exception();
      tickets->cancel();
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(count - 1);
  try {
    for (size_t lane = 1; lane < count; lane++) threads.emplace_back(guarded, lane);
  } catch (const std::system_error&) {
    // The lanes that did start take all the tickets.
  }
  guarded(0);
  for (std::thread& thread : threads) thread.join();
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace fastmove
