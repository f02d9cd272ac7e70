#include "cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>

namespace fastmove::cuda {
namespace {

using GetProcAddress = Result (*)(const char*, void**, int, uint64_t, int*);
constexpr uint64_t kLegacyDefaultStream = 1;  // what torch means by stream 0

std::atomic<bool> forked{false};

template <class Function>
bool resolve(GetProcAddress find, const char* name, int version, Function& function) {
  void* address = nullptr;
  int status = 0;
  if (find(name, &address, version, kLegacyDefaultStream, &status) != kSuccess) return false;
  function = reinterpret_cast<Function>(address);
  return address != nullptr;
}

std::string load(Driver& table) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return "libcuda.so.1 was not found";
  auto find = reinterpret_cast<GetProcAddress>(dlsym(library, "cuGetProcAddress_v2"));
  if (!find) return "the driver is older than CUDA 12.0";
#define X(name, version, ...) \
  if (!resolve(find, #name, version, table.name)) return "the driver lacks " #name;
  FASTMOVE_DRIVER_FUNCTIONS(X)
#undef X
  if (Result result = table.cuInit(0)) return "cuInit gave error " + std::to_string(result);
  table.cuDriverGetVersion(&table.version);
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return "";
}

}  // namespace

const Driver& probe_driver() {
  // Never destroyed, like every global here: the driver may be gone before exit handlers run.
  static const Driver* table = [] {
    auto* loaded = new Driver;
    loaded->problem = load(*loaded);
    return loaded;
  }();
  return *table;
}

const Driver& driver() {
  if (forked) {
    throw Error(
        "CUDA cannot be used in a child forked after the parent used it. Start the process with "
        "the 'spawn' method, or keep its tensors on the CPU.");
  }
  const Driver& table = probe_driver();
  if (!table.problem.empty()) throw Error("the CUDA driver is unusable: " + table.problem);
  return table;
}

bool forked_after_use() { return forked; }

std::string failure(Result result, const char* function) {
  if (result == kSuccess) return "";
  const char* name = nullptr;
  probe_driver().cuGetErrorName(result, &name);
  return std::string(function) + " gave " + (name ? name : "error") + " (" +
         std::to_string(result) + ")";
}

void check(Result result, const char* function) {
  if (result == kSuccess) return;
  throw Error("CUDA error: " + failure(result, function) +
              ". It may come from earlier work on the device: run with CUDA_LAUNCH_BLOCKING=1 "
              "to find that, or with FASTMOVE_COPY=torch to let torch make the copies.");
}

}  // namespace fastmove::cuda
