// Owners of driver handles. Destructors never throw, and do nothing in a forked child.
#pragma once

#include <map>
#include <utility>

#include "cuda/driver.h"

namespace fastmove::cuda {

// The caller's current stream on each device that a transfer touches.
using CallerStreams = std::map<int, StreamHandle>;

// Makes a device's primary context, the one torch uses, current on this thread for a scope. It
// also relaxes the thread's capture mode, so that a graph capture elsewhere is not disturbed.
class ContextGuard {
 public:
  explicit ContextGuard(int device);
  ~ContextGuard();
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;

 private:
  int capture_mode_ = kCaptureModeRelaxed;
};

class Event {
 public:
  // Waiting spins, which wakes sooner, unless `sleeps` is set.
  explicit Event(int device, bool sleeps = false);
  ~Event();
  Event(Event&& other) noexcept
      : device_(other.device_), handle_(std::exchange(other.handle_, nullptr)) {}

  EventHandle handle() const { return handle_; }
  void record(StreamHandle stream);
  void hold_back(StreamHandle stream) const;  // its later work starts after the event
  void wait() const;                          // blocks the host

 private:
  int device_;
  EventHandle handle_ = nullptr;
};

// Whether a device has one of the attributes in driver.h.
bool device_has(int device, int attribute);

// Throws if the stream is capturing a graph: a copy would be recorded instead of made.
void refuse_capture(int device, StreamHandle stream);

// Waits for a stream on an error path. False if its work may still be running.
bool drain(int device, StreamHandle stream) noexcept;

// A private non-blocking stream, lent from a pool. Its work starts after all that the caller had
// queued when it was constructed, so construct it on the caller's thread.
class PrivateStream {
 public:
  PrivateStream(int device, StreamHandle caller);
  ~PrivateStream();
  PrivateStream(const PrivateStream&) = delete;
  PrivateStream& operator=(const PrivateStream&) = delete;

  StreamHandle handle() const { return handle_; }
  // Sleeps until the caller's earlier work is done, which may take a whole training step.
  void wait_for_caller() const { queued_so_far_.wait(); }
  // After a failed drain the stream is not reused.
  bool drain() noexcept { return reusable_ = cuda::drain(device_, handle_); }

 private:
  int device_;
  Event queued_so_far_;
  StreamHandle handle_ = nullptr;
  bool reusable_ = true;
};

// Whether the driver may be copying into this host address: true when in doubt.
bool may_be_pinned(const void* address);

}  // namespace fastmove::cuda
