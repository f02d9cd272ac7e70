#include "lanes.h"

#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace fastmove {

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
