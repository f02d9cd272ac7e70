#include "machine.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <sstream>
#include <string>
#include <utility>

namespace cudasim {
namespace {

constexpr int kPoison = 0xA5;
constexpr size_t kAlignment = 512;
constexpr size_t kArenaBytes = size_t{256} << 30;

enum class Phase { kFresh, kReady, kForked, kExiting };

struct Device {
  int holders = 0;
  size_t used = 0;
  Stream* legacy = nullptr;
};

struct Failure {
  std::string prefix;
  CUresult error = CUDA_SUCCESS;
  int skip = 0;
  int times = 0;
};

struct State {
  Phase phase = Phase::kFresh;
  Failure failure;
  bool has_free_link = false;
  CUresult context_error = CUDA_SUCCESS;
  std::map<int, Device> devices;
  std::map<const char*, Region> regions;
  // These only grow, so a stale handle cannot name a new object and a stack outlives its thread.
  std::deque<Stream> all_streams;
  std::deque<Event> all_events;
  std::deque<std::vector<int>> all_contexts;
  std::set<Stream*> streams;  // live handles
  std::set<Event*> events;
  std::set<Stream*> busy;  // streams with pending work, destroyed ones too
  std::map<std::string, int64_t> counters = {
      {"copy_calls", 0},    {"launches", 0},     {"module_loads", 0}, {"host_waits", 0},
      {"device_syncs", 0},  {"d2h_bytes", 0},    {"h2d_bytes", 0},    {"pageable_bytes", 0},
      {"pinned_allocs", 0}, {"pinned_bytes", 0}, {"pinned_peak", 0},  {"live_streams", 0},
      {"live_events", 0},   {"spun_behind", 0}};
};

// Never destroyed: libraries call into CUDA from their own exit handlers.
State& state() {
  static auto* instance = new State;
  return *instance;
}

// As on a real driver, the list ends at its first entry that is not a device.
int visible_devices() {
  int installed = setting("CUDASIM_DEVICES", 2);
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return installed;
  std::istringstream entries(list);
  std::set<int> visible;
  for (int index; entries >> index && index >= 0 && index < installed; entries.ignore())
    visible.insert(index);
  return visible.size();
}

char* map_pages(size_t size, int protection) {
  void* pages = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  if (protection != PROT_NONE) {
    madvise(pages, size, MADV_HUGEPAGE);
    std::memset(pages, kPoison, size);
  }
  return static_cast<char*>(pages);
}

// Faults a range in, as page locking does; false if it is unmapped or lacks the access.
bool populate(void* address, size_t size, bool read_only) {
  int advice = read_only ? MADV_POPULATE_READ : MADV_POPULATE_WRITE;
  if (madvise(nullptr, 0, advice) != 0) return true;  // Linux before 5.14 cannot tell
  size_t lead = reinterpret_cast<uintptr_t>(address) % getpagesize();
  return madvise(static_cast<char*>(address) - lead, size + lead, advice) == 0;
}

// The unreadable range that all device addresses come from.
char* arena() {
  static char* start = map_pages(kArenaBytes, PROT_NONE);
  return start;
}

bool in_arena(const void* address) {
  return arena() && address >= arena() && address < arena() + kArenaBytes;
}

// First fit, so that allocations are often adjacent and addresses come back, as on a device.
char* free_device_address(size_t size) {
  char* address = arena();
  auto& regions = state().regions;
  for (auto next = regions.lower_bound(address);
       next != regions.end() && next->first < address + size; ++next)
    address = next->second.start + (next->second.size + kAlignment - 1) / kAlignment * kAlignment;
  return in_arena(address + size - 1) ? address : nullptr;
}

char* bytes_of(const void* at) {
  auto* address = static_cast<char*>(const_cast<void*>(at));
  Region region = region_of(address);
  return region.backing ? region.backing + (address - region.start) : address;
}

bool has_room(Memory kind, int device, size_t size) {
  bool on_device = kind == Memory::kDevice;
  size_t used = on_device ? device_used(device) : state().counters["pinned_bytes"];
  size_t limit = on_device
                     ? device_capacity()
                     : setting("CUDASIM_PINNED_LIMIT", sysconf(_SC_PHYS_PAGES) * getpagesize());
  return size <= limit && used <= limit - size;
}

void track(Region region) {
  state().regions[region.start] = region;
  if (region.kind == Memory::kDevice) {
    state().devices[region.device].used += region.size;
  } else {
    count("pinned_allocs");
    count("pinned_bytes", region.size);
    count_peak("pinned_peak", state().counters["pinned_bytes"]);
  }
}

Mark end_of(Stream* stream) { return {stream, stream->queued}; }
Stream* new_stream(int device, bool joins_legacy) {
  return &state().all_streams.emplace_back(Stream{device, joins_legacy});
}

Stream* legacy_stream(int device) {
  Stream*& legacy = state().devices[device].legacy;
  return legacy ? legacy : legacy = new_stream(device, true);
}

// Keeps its own stack, because a chain of waits can be of any length.
void run_until(Mark goal, bool spins = false) {
  std::vector<Mark> goals{goal};
  while (!goals.empty()) {
    Stream* stream = goals.back().stream;
    if (reached(goals.back())) {
      goals.pop_back();
    } else if (Operation& next = stream->pending.front(); !next.after.empty()) {
      goals.push_back(next.after.back());
      next.after.pop_back();
    } else {
      if (next.run) next.run();
      if (next.run && spins && stream != goal.stream) count("spun_behind");
      stream->pending.pop_front();
      if (++stream->done == stream->queued) state().busy.erase(stream);
    }
  }
}

void drain() {
  count("device_syncs");
  while (!state().busy.empty()) run_until(end_of(*state().busy.begin()));
}

}  // namespace

size_t setting(const char* name, size_t fallback) {
  const char* text = std::getenv(name);
  return text && *text ? std::strtoull(text, nullptr, 10) : fallback;
}

std::recursive_mutex& mutex() {
  static auto* instance = new std::recursive_mutex;
  return *instance;
}

CUresult initialize() {
  if (device_count() == 0) return CUDA_ERROR_NO_DEVICE;
  if (state().phase == Phase::kFresh) {
    state().phase = Phase::kReady;
    pthread_atfork(nullptr, nullptr, [] {
      new (&mutex()) std::recursive_mutex;  // its holder did not come along
      state().phase = Phase::kForked;
    });
    std::atexit([] {
      Lock lock(mutex());
      state().phase = Phase::kExiting;
    });
  }
  return admit("cuInit");
}

CUresult admit(const char* function) {
  if (state().phase == Phase::kExiting) return CUDA_ERROR_DEINITIALIZED;
  if (state().phase != Phase::kReady) return CUDA_ERROR_NOT_INITIALIZED;
  if (context_error()) return context_error();
  Failure& failure = state().failure;
  if (!failure.times || std::strncmp(function, failure.prefix.c_str(), failure.prefix.size()))
    return CUDA_SUCCESS;
  if (failure.skip > 0) {
    failure.skip--;
    return CUDA_SUCCESS;
  }
  if (failure.times > 0) failure.times--;
  return failure.error;
}

int device_count() {
  static int devices = visible_devices();
  return devices;
}

bool lacks(int attribute) {
  const char* list = std::getenv("CUDASIM_LACKS");
  std::istringstream entries(list ? list : "");
  for (int listed; entries >> listed; entries.ignore())
    if (listed == attribute) return true;
  return false;
}

void ruin_context() { state().context_error = CUDA_ERROR_ILLEGAL_ADDRESS; }
CUresult context_error() { return state().context_error; }

int driver_version() { return setting("CUDASIM_DRIVER_VERSION", CUDA_VERSION); }
size_t device_capacity() { return setting("CUDASIM_MEMORY", size_t{16} << 30); }
size_t device_used(int device) { return state().devices[device].used; }
void count(const char* counter, int64_t amount) { state().counters.at(counter) += amount; }

void count_peak(const char* counter, int64_t value) {
  int64_t& peak = state().counters.at(counter);
  peak = std::max(peak, value);
}

std::vector<int>& contexts() {
  Lock lock(mutex());
  thread_local auto* stack = &state().all_contexts.emplace_back();
  return *stack;
}

void retain(int device) { state().devices[device].holders++; }
bool is_active(int device) { return state().devices[device].holders > 0; }

bool release(int device) {
  if (!is_active(device)) return false;
  if (--state().devices[device].holders > 0) return true;
  for (Stream* stream : std::set(state().streams))
    if (stream->device == device) destroy_stream(stream);
  for (Event* event : std::set(state().events))
    if (event->device == device) destroy_event(event);
  return true;
}

Region region_of(const void* address) {
  auto next = state().regions.upper_bound(static_cast<const char*>(address));
  if (next == state().regions.begin()) return {};
  const Region& region = (--next)->second;
  return address < region.start + region.size ? region : Region{};
}

void* allocate(Memory kind, int device, size_t size) {
  if (!has_room(kind, device, size)) return nullptr;
  char* backing = map_pages(size, PROT_READ | PROT_WRITE);
  if (!backing) return nullptr;
  char* start = kind == Memory::kDevice ? free_device_address(size) : backing;
  if (start)
    track({kind, device, start, size, backing});
  else
    munmap(backing, size);
  return start;
}

CUresult pin(int device, void* address, size_t size, bool read_only) {
  auto* start = static_cast<char*>(address);
  if (lacks(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)) return CUDA_ERROR_NOT_SUPPORTED;
  if (size > setting("CUDASIM_REGISTER_LIMIT", size_t{2'000'000'000}))
    return CUDA_ERROR_INVALID_VALUE;
  if (!size || in_arena(start) || !populate(start, size, read_only))
    return CUDA_ERROR_INVALID_VALUE;
  auto next = state().regions.lower_bound(start);
  if (region_of(start).size || (next != state().regions.end() && next->first < start + size))
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  if (!has_room(Memory::kRegistered, device, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  track({Memory::kRegistered, device, start, size, start});
  return CUDA_SUCCESS;
}

bool discard(Memory kind, void* address) {
  Region region = region_of(address);
  if (region.kind != kind || region.start != address) return false;
  drain();
  if (kind == Memory::kDevice)
    state().devices[region.device].used -= region.size;
  else
    count("pinned_bytes", -static_cast<int64_t>(region.size));
  if (kind != Memory::kRegistered) munmap(region.backing, region.size);
  return state().regions.erase(region.start);
}

// A range that starts in a region must end in it, even if another follows at once.
bool is_valid_range(const void* address, size_t size) {
  Region region = region_of(address);
  if (region.kind == Memory::kPageable) return address && !in_arena(address);
  return size <= region.size - (static_cast<const char*>(address) - region.start);
}

Stream* create_stream(int device, bool joins_legacy) {
  count("live_streams");
  return *state().streams.insert(new_stream(device, joins_legacy)).first;
}

Event* create_event(int device, bool timed) {
  count("live_events");
  return *state().events.insert(&state().all_events.emplace_back(Event{device, timed})).first;
}

Stream* find_stream(void* handle, int device) {
  if (!handle || handle == CU_STREAM_LEGACY) return legacy_stream(device);
  if (handle == CU_STREAM_PER_THREAD) {
    thread_local std::map<int, Stream*> own;
    return own[device] ? own[device] : own[device] = new_stream(device, true);
  }
  auto* stream = static_cast<Stream*>(handle);
  return state().streams.count(stream) ? stream : nullptr;
}

Event* find_event(void* handle) {
  auto* event = static_cast<Event*>(handle);
  return state().events.count(event) ? event : nullptr;
}

bool destroy_stream(void* handle) {
  bool live = state().streams.erase(static_cast<Stream*>(handle));
  count("live_streams", -live);
  return live;
}

bool destroy_event(void* handle) {
  bool live = state().events.erase(static_cast<Event*>(handle));
  count("live_events", -live);
  return live;
}

Mark enqueue(Stream* stream, std::function<void()> run, Mark after) {
  Operation operation{{after}, std::move(run)};
  Stream* legacy = legacy_stream(stream->device);
  if (stream == legacy) {
    for (Stream* other : state().busy)
      if (other != legacy && other->joins_legacy && other->device == stream->device)
        operation.after.push_back(end_of(other));
  } else if (stream->joins_legacy) {
    operation.after.push_back(end_of(legacy));
  }
  stream->pending.push_back(std::move(operation));
  stream->queued++;
  state().busy.insert(stream);
  static bool eager = setting("CUDASIM_EAGER", 0);
  if (eager) run_until(end_of(stream));
  return end_of(stream);
}

bool is_free(Memory host) { return state().has_free_link && host != Memory::kPageable; }

Mark copy(void* to, const void* from, size_t size, Stream* stream, bool read_now) {
  Memory to_kind = region_of(to).kind, from_kind = region_of(from).kind;
  bool to_device = to_kind == Memory::kDevice, from_device = from_kind == Memory::kDevice;
  if (to_device != from_device) count(to_device ? "h2d_bytes" : "d2h_bytes", size);
  if (to_kind == Memory::kPageable || from_kind == Memory::kPageable) count("pageable_bytes", size);

  if (to_device != from_device && is_free(to_device ? from_kind : to_kind)) size = 0;

  char* target = bytes_of(to);
  const char* source = bytes_of(from);
  if (!read_now) return enqueue(stream, [=] { std::memmove(target, source, size); });
  return enqueue(
      stream, [target, staged = std::string(source, size)] { staged.copy(target, staged.size()); });
}

void fill(void* to, int value, size_t size, Stream* stream) {
  enqueue(stream, [=, target = bytes_of(to)] { std::memset(target, value, size); });
}

void host_wait(Mark mark, bool spins) {
  if (!reached(mark)) count("host_waits");
  run_until(mark, spins);
}

void host_wait(Stream* stream) {
  host_wait(end_of(stream));
  if (stream == legacy_stream(stream->device))
    run_until(enqueue(stream, nullptr));  // and the streams that join it
}

void host_wait_device(int device) {
  count("device_syncs");
  for (Stream* stream : std::set(state().busy))
    if (stream->device == device) run_until(end_of(stream));
}

bool reached(Mark mark) { return !mark.stream || mark.stream->done >= mark.count; }

bool poll(Mark mark) {
  if (reached(mark)) return true;
  if (!std::exchange(mark.stream->pending[mark.count - mark.stream->done - 1].polled, true))
    return false;
  run_until(mark);
  return true;
}

}  // namespace cudasim

extern "C" int64_t cudasim_counter(const char* name) {
  cudasim::Lock lock(cudasim::mutex());
  auto entry = cudasim::state().counters.find(name);
  return entry == cudasim::state().counters.end() ? -1 : entry->second;
}

extern "C" void cudasim_fail(const char* prefix, int error, int skip, int times) {
  cudasim::Lock lock(cudasim::mutex());
  cudasim::state().failure = {prefix, static_cast<CUresult>(error), skip, times};
}

extern "C" void cudasim_free_link(int is_free) {
  cudasim::Lock lock(cudasim::mutex());
  cudasim::state().has_free_link = is_free;
}
