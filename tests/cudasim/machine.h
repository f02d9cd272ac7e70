// A model of a machine with CUDA devices that can copy memory, and run no kernel but fastmove's.
//
// It is built to expose missing synchronisation: queued work runs as late as the CUDA
// contract allows, fresh memory is poisoned, and a device address faults on the host.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

namespace cudasim {

struct Stream;

// The point in a stream after its first `count` operations.
struct Mark {
  Stream* stream = nullptr;
  uint64_t count = 0;
};

struct Operation {
  std::vector<Mark> after;
  std::function<void()> run;
  bool polled = false;
};

struct Stream {
  int device;
  bool joins_legacy;  // created without the non-blocking flag
  bool capturing = false;
  uint64_t queued = 0;
  uint64_t done = 0;
  std::deque<Operation> pending = {};
};

struct Event {
  int device;
  bool timed;
  Mark mark = {};
  double recorded_ms = 0;
  bool sleeps = false;
};

enum class Memory { kPageable, kDevice, kPinned, kRegistered };

// One allocation or registration. The default stands for any memory that CUDA does not know.
struct Region {
  Memory kind = Memory::kPageable;
  int device = CU_DEVICE_INVALID;
  char* start = nullptr;
  size_t size = 0;
  char* backing = nullptr;  // where the bytes really are
};

// Every entry point holds this while it uses anything below.
using Lock = std::lock_guard<std::recursive_mutex>;
std::recursive_mutex& mutex();

size_t setting(const char* name, size_t fallback);  // from the environment

CUresult initialize();
CUresult admit(
    const char* function);  // fails before cuInit, after fork, at exit, or by cudasim_fail
int driver_version();
bool lacks(int attribute);  // it is listed in CUDASIM_LACKS
void ruin_context();        // every later call fails
CUresult context_error();   // which a wait reports if the work that it waited for has ruined it
int device_count();
size_t device_capacity();
size_t device_used(int device);

// The calling thread's context stack, as device ordinals. Both APIs share it.
std::vector<int>& contexts();
void retain(int device);
bool release(int device);  // the last one destroys the device's streams and events
bool is_active(int device);

Region region_of(const void* address);
void* allocate(Memory kind, int device, size_t size);  // null when there is no room
CUresult pin(int device, void* address, size_t size, bool read_only);
bool discard(Memory kind, void* address);  // false unless a region of this kind starts here
bool is_valid_range(const void* address, size_t size);

Stream* create_stream(int device, bool joins_legacy);
Event* create_event(int device, bool timed);
Stream* find_stream(void* handle,
                    int device);  // null for a dead handle; `device` is for default streams
Event* find_event(void* handle);
bool destroy_stream(void* handle);
bool destroy_event(void* handle);

Mark enqueue(Stream* stream, std::function<void()> run, Mark after = {});
bool is_free(Memory host);  // whether a copy between it and a device is skipped just now
Mark copy(void* to, const void* from, size_t size, Stream* stream, bool read_now);
void fill(void* to, int value, size_t size, Stream* stream);
void host_wait(Mark mark, bool spins = false);
void host_wait(Stream* stream);
void host_wait_device(int device);
bool reached(Mark mark);
bool poll(Mark mark);  // "not ready" once, then complete

void count(const char* counter, int64_t amount = 1);
void count_peak(const char* counter, int64_t value);

}  // namespace cudasim
