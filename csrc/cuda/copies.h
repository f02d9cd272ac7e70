// Queueing many copies between one device and host memory.
#pragma once

#include <vector>

#include "cuda/driver.h"

namespace fastmove::cuda {

enum class Direction { kToHost, kToDevice };

// Copies that do not overlap each other. None is empty.
class Copies {
 public:
  void add(char* device_address, char* host_address, size_t size);

  // Queues them with the driver's batch call if `batch` is set and the driver takes it, else one
  // by one. A batch needs pinned memory and a stream other than the default one.
  void queue(Direction direction, int device, StreamHandle stream, bool batch);

 private:
  bool queue_batch(Direction direction, StreamHandle stream, size_t first, size_t count);

  std::vector<Pointer> device_addresses_;
  std::vector<Pointer> host_addresses_;
  std::vector<size_t> sizes_;
};

bool has_batch_call();

}  // namespace fastmove::cuda
