#include "cuda/handles.h"

#include <mutex>
#include <vector>

namespace fastmove::cuda {
namespace {

struct Device {
  ContextHandle context = nullptr;  // retained once, never released
  std::vector<StreamHandle> idle_streams;
};

struct Devices {
  std::mutex mutex;
  std::map<int, Device> by_ordinal;
};

Devices& devices() {
  static auto* instance = new Devices;
  return *instance;
}

ContextHandle primary_context(int ordinal) {
  driver();  // throws in a forked child, where the lock below may be held for good
  std::lock_guard lock(devices().mutex);
  Device& device = devices().by_ordinal[ordinal];
  if (!device.context) {
    int handle = 0;
    FASTMOVE_CUDA(cuDeviceGet, &handle, ordinal);
    FASTMOVE_CUDA(cuDevicePrimaryCtxRetain, &device.context, handle);
  }
  return device.context;
}

template <class Cleanup>
bool attempt(int device, Cleanup cleanup) noexcept {
  try {
    ContextGuard guard(device);
    return cleanup() == kSuccess;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

ContextGuard::ContextGuard(int device) {
  ContextHandle context = primary_context(device);
  FASTMOVE_CUDA(cuCtxPushCurrent, context);
  probe_driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
}

ContextGuard::~ContextGuard() {
  ContextHandle popped = nullptr;
  probe_driver().cuThreadExchangeStreamCaptureMode(&capture_mode_);
  probe_driver().cuCtxPopCurrent(&popped);
}

Event::Event(int device, bool sleeps) : device_(device) {
  ContextGuard guard(device_);
  FASTMOVE_CUDA(cuEventCreate, &handle_, kEventDisableTiming | (sleeps ? kEventBlockingSync : 0));
}

Event::~Event() {
  if (handle_) attempt(device_, [&] { return driver().cuEventDestroy(handle_); });
}

void Event::record(StreamHandle stream) {
  ContextGuard guard(device_);
  FASTMOVE_CUDA(cuEventRecord, handle_, stream);
}

void Event::hold_back(StreamHandle stream) const {
  ContextGuard guard(device_);
  FASTMOVE_CUDA(cuStreamWaitEvent, stream, handle_, 0);
}

void Event::wait() const {
  ContextGuard guard(device_);
  FASTMOVE_CUDA(cuEventSynchronize, handle_);
}

bool device_has(int device, int attribute) {
  int handle = 0;
  int value = 0;
  FASTMOVE_CUDA(cuDeviceGet, &handle, device);
  return driver().cuDeviceGetAttribute(&value, attribute, handle) == kSuccess && value;
}

void refuse_capture(int device, StreamHandle stream) {
  ContextGuard guard(device);
  int capturing = 0;
  FASTMOVE_CUDA(cuStreamIsCapturing, stream, &capturing);
  if (capturing) {
    throw Error("the current stream of cuda:" + std::to_string(device) +
                " is capturing a CUDA graph. Save or load before or after the capture.");
  }
}

bool drain(int device, StreamHandle stream) noexcept {
  auto synchronize = [&] { return driver().cuStreamSynchronize(stream); };
  // The first call may only report, and thereby clear, an earlier error.
  return attempt(device, synchronize) || attempt(device, synchronize);
}

PrivateStream::PrivateStream(int device, StreamHandle caller)
    : device_(device), queued_so_far_(device, /*sleeps=*/true) {
  refuse_capture(device, caller);
  ContextGuard guard(device);
  queued_so_far_.record(caller);

  std::lock_guard lock(devices().mutex);
  auto& idle = devices().by_ordinal[device].idle_streams;
  if (idle.empty()) {
    FASTMOVE_CUDA(cuStreamCreate, &handle_, kStreamNonBlocking);
    idle.push_back(handle_);
  }
  handle_ = idle.back();
  FASTMOVE_CUDA(cuStreamWaitEvent, handle_, queued_so_far_.handle(), 0);
  idle.pop_back();  // last, so that a failure above leaves the stream in the pool
}

PrivateStream::~PrivateStream() {
  if (forked_after_use() || !reusable_) return;
  std::lock_guard lock(devices().mutex);
  devices().by_ordinal[device_].idle_streams.push_back(handle_);
}

bool may_be_pinned(const void* address) {
  int attribute = kAttributeMemoryType;
  unsigned memory_type = 0;  // stays 0 for memory that CUDA does not know
  void* out = &memory_type;
  auto pointer = reinterpret_cast<Pointer>(address);
  return driver().cuPointerGetAttributes(1, &attribute, &out, pointer) != kSuccess || memory_type;
}

}  // namespace fastmove::cuda
