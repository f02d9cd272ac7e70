// Queueing many copies between a device and host memory.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "cuda/row.h"
#include "pool.h"

namespace fastmove {

enum class Direction { kToHost, kToDevice };

// A copy is never empty. Neighbours are not merged, because one copy may not span two allocations.
struct Copy {
  char* on_device;
  char* on_host;
  size_t size;
};

// Queues the copies of one transfer. It owns the tables that the kernel reads, so it must last
// until they are done. Thread-safe.
class Copier {
 public:
  explicit Copier(const Options& options) : options_(options) {}

  // The copies do not overlap each other, and their host side is `memory`. Each is one call of the
  // driver, unless the options choose the kernel and the device can run it. Then all but the
  // largest share one launch.
  void queue(std::vector<Copy> copies, Direction direction, int device, cuda::StreamHandle stream,
             Block::Kind memory);
  // Keeps the tables from being lent again. Call it if the copies could not be waited for.
  void condemn();

 private:
  std::string launch(const Copy* first, const Copy* last, Direction direction, int device,
                     cuda::StreamHandle stream);
  std::pair<cuda::Row*, Block::Kind> reserve_rows(size_t count, int device);

  const Options options_;
  std::mutex mutex_;           // for the members below
  std::vector<Lease> tables_;  // no row is used twice, so none can change under a launch
  cuda::Row* next_row_ = nullptr;
  size_t free_rows_ = 0;
};

// The driver's calls that have made copies since the process began.
struct CopyCounts {
  size_t batches;  // launches of the kernel
  size_t refused;  // launches that had to be single copies instead
  size_t singles;
};
CopyCounts copy_counts();
// Why the latest launch was refused, or "" if none was.
std::string latest_refusal();

}  // namespace fastmove
