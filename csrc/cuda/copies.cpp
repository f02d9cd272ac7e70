#include "cuda/copies.h"

#include <algorithm>
#include <atomic>

#include "cuda/handles.h"

namespace fastmove::cuda {
namespace {

// Batches of tens of thousands of entries have crashed driver 580.
constexpr size_t kMaxBatchEntries = 1024;

// A batch saves the few microseconds of a call, in which the bus moves about this much.
constexpr size_t kSmallBytes = size_t{256} << 10;
constexpr size_t kLeastBatchEntries = 4;

std::atomic<size_t> batches{0}, refused{0}, singles{0};

// In a batch the device itself uses the host's addresses. Where it cannot, as with registered
// memory on WSL2, the call succeeds and the context is then ruined.
bool may_batch(int device, HostMemory memory) {
  return device_has(device, kDeviceUnifiedAddressing) &&
         (memory == HostMemory::kDriverAllocated ||
          (memory == HostMemory::kRegistered &&
           device_has(device, kDeviceUsesRegisteredAddresses)));
}

}  // namespace

bool has_batch_call() { return probe_driver().batch_12080 || probe_driver().batch_13000; }

CopyCounts copy_counts() { return {batches, refused, singles}; }

void Copies::add(char* device_address, char* host_address, size_t size) {
  // Neighbours are never merged: one copy may not span two allocations.
  Columns& columns = size <= kSmallBytes ? small_ : large_;
  columns.device_addresses.push_back(reinterpret_cast<Pointer>(device_address));
  columns.host_addresses.push_back(reinterpret_cast<Pointer>(host_address));
  columns.sizes.push_back(size);
}

void Copies::queue(Direction direction, int device, StreamHandle stream, HostMemory memory,
                   bool batch) {
  ContextGuard guard(device);
  large_.queue_each(direction, stream, 0, large_.sizes.size());
  for (size_t first = 0; first < small_.sizes.size(); first += kMaxBatchEntries) {
    size_t count = std::min(kMaxBatchEntries, small_.sizes.size() - first);
    if (batch && count >= kLeastBatchEntries && has_batch_call()) {
      bool taken = may_batch(device, memory) && small_.queue_batch(direction, stream, first, count);
      (taken ? batches : refused)++;
      if (taken) continue;
    }
    small_.queue_each(direction, stream, first, count);
  }
}

void Copies::Columns::queue_each(Direction direction, StreamHandle stream, size_t first,
                                 size_t count) {
  for (size_t i = first; i < first + count; i++) {
    auto* host = reinterpret_cast<void*>(host_addresses[i]);
    if (direction == Direction::kToHost) {
      FASTMOVE_CUDA(cuMemcpyDtoHAsync, host, device_addresses[i], sizes[i], stream);
    } else {
      FASTMOVE_CUDA(cuMemcpyHtoDAsync, device_addresses[i], host, sizes[i], stream);
    }
  }
  singles += count;
}

// False if the driver declined. Single copies then either work or name the real fault.
bool Copies::Columns::queue_batch(Direction direction, StreamHandle stream, size_t first,
                                  size_t count) {
  Pointer* to = &host_addresses[first];
  Pointer* from = &device_addresses[first];
  if (direction == Direction::kToDevice) std::swap(to, from);
  // With any other source order the driver may read before the stream's waits are over.
  CopyAttributes attributes{kSourceOrderStream, {}, {}, 0};
  size_t attributes_from = 0;
  size_t failed = 0;
  const Driver& api = driver();
  Result result = api.batch_13000 ? api.batch_13000(to, from, &sizes[first], count, &attributes,
                                                    &attributes_from, 1, stream)
                                  : api.batch_12080(to, from, &sizes[first], count, &attributes,
                                                    &attributes_from, 1, &failed, stream);
  if (result == kNotSupported || result == kInvalidValue) return false;
  check(result, "cuMemcpyBatchAsync");
  return true;
}

}  // namespace fastmove::cuda
