// Queueing many copies between one device and host memory.
#pragma once

#include <vector>

#include "cuda/driver.h"

namespace fastmove::cuda {

enum class Direction { kToHost, kToDevice };

// What the host's side of the copies is.
enum class HostMemory { kPageable, kRegistered, kDriverAllocated };

// Copies that do not overlap each other. None is empty.
class Copies {
 public:
  void add(char* device_address, char* host_address, size_t size);

  // Queues many small ones with the driver's batch call, if `batch` is set and the device and the
  // driver take it. The rest go one by one. The stream is not the default one.
  void queue(Direction direction, int device, StreamHandle stream, HostMemory memory, bool batch);

 private:
  struct Columns {
    std::vector<Pointer> device_addresses;
    std::vector<Pointer> host_addresses;
    std::vector<size_t> sizes;

    void queue_each(Direction direction, StreamHandle stream, size_t first, size_t count);
    bool queue_batch(Direction direction, StreamHandle stream, size_t first, size_t count);
  };
  Columns small_, large_;
};

bool has_batch_call();

// Since the process began.
struct CopyCounts {
  size_t batches;  // that the driver took
  size_t refused;  // batches that it declined, or that the device cannot take
  size_t singles;
};
CopyCounts copy_counts();

}  // namespace fastmove::cuda
