#include "cuda/copies.h"

#include <algorithm>
#include <atomic>

#include "cuda/handles.h"

namespace fastmove::cuda {
namespace {

// Batches of tens of thousands of entries have crashed driver 580.
constexpr size_t kMaxBatchEntries = 1024;

std::atomic<bool> batch_unsupported{false};

}  // namespace

bool has_batch_call() {
  return (probe_driver().batch_12080 || probe_driver().batch_13000) && !batch_unsupported;
}

void Copies::add(char* device_address, char* host_address, size_t size) {
  // Neighbours are never merged: one copy may not span two allocations.
  device_addresses_.push_back(reinterpret_cast<Pointer>(device_address));
  host_addresses_.push_back(reinterpret_cast<Pointer>(host_address));
  sizes_.push_back(size);
}

void Copies::queue(Direction direction, int device, StreamHandle stream, bool batch) {
  ContextGuard guard(device);
  for (size_t first = 0; first < sizes_.size(); first += kMaxBatchEntries) {
    size_t count = std::min(kMaxBatchEntries, sizes_.size() - first);
    if (batch && count > 1 && has_batch_call() && queue_batch(direction, stream, first, count)) {
      continue;
    }
    for (size_t i = first; i < first + count; i++) {
      auto* host = reinterpret_cast<void*>(host_addresses_[i]);
      if (direction == Direction::kToHost) {
        FASTMOVE_CUDA(cuMemcpyDtoHAsync, host, device_addresses_[i], sizes_[i], stream);
      } else {
        FASTMOVE_CUDA(cuMemcpyHtoDAsync, device_addresses_[i], host, sizes_[i], stream);
      }
    }
  }
}

// False if the driver declined. Single copies then either work or name the real fault.
bool Copies::queue_batch(Direction direction, StreamHandle stream, size_t first, size_t count) {
  Pointer* to = &host_addresses_[first];
  Pointer* from = &device_addresses_[first];
  if (direction == Direction::kToDevice) std::swap(to, from);
  // With any other source order the driver may read before the stream's waits are over.
  CopyAttributes attributes{kSourceOrderStream, {}, {}, 0};
  size_t attributes_from = 0;
  size_t failed = 0;
  const Driver& api = driver();
  Result result = api.batch_13000 ? api.batch_13000(to, from, &sizes_[first], count, &attributes,
                                                    &attributes_from, 1, stream)
                                  : api.batch_12080(to, from, &sizes_[first], count, &attributes,
                                                    &attributes_from, 1, &failed, stream);
  if (result == kNotSupported) batch_unsupported = true;
  if (result == kNotSupported || result == kInvalidValue) return false;
  check(result, "cuMemcpyBatchAsync");
  return true;
}

}  // namespace fastmove::cuda
