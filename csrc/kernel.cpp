#include "kernel.h"

#include <cstring>
#include <map>
#include <mutex>

#include "copy_rows_ptx.h"  // made by CMakeLists.txt
#include "cuda/handles.h"

namespace fastmove {
namespace {

constexpr unsigned kThreadsPerRow = 256;

struct Kernel {
  cuda::FunctionHandle function = nullptr;  // set once it has passed its trial; never unloaded
  std::string problem;                      // set if it never will
};

std::string launch(cuda::FunctionHandle function, const cuda::Row* table, size_t count,
                   cuda::StreamHandle stream) {
  void* arguments[] = {&table};
  return FASTMOVE_CUDA_FAILURE(cuLaunchKernel, function, static_cast<unsigned>(count), 1, 1,
                               kThreadsPerRow, 1, 1, 0, stream, arguments, nullptr);
}

// Copies with each pair of alignments, from a few bytes to several rounds of a block's threads. It
// stays within pinned memory, because allocating on the device would go around torch's allocator.
struct Trial {
  static constexpr size_t kRows = 16 * 16;
  static constexpr size_t kStrideBytes = 4608;

  cuda::Row table[kRows];
  alignas(16) char sources[kStrideBytes];
  alignas(16) char targets[kRows][kStrideBytes];

  void prepare() {
    for (size_t i = 0; i < kStrideBytes; i++) sources[i] = static_cast<char>(1 + i % 251);
    std::memset(targets, 0, sizeof targets);
    for (size_t i = 0; i < kRows; i++) {
      table[i] = {targets[i] + i % 16, sources + i / 16, i % 3 ? kStrideBytes - 32 - i : i % 40};
    }
  }

  // Each row has arrived, and the bytes around it are untouched.
  bool is_right() const {
    for (size_t i = 0; i < kRows; i++) {
      char expected[kStrideBytes] = {};
      std::memcpy(expected + (table[i].to - targets[i]), table[i].from, table[i].size);
      if (std::memcmp(expected, targets[i], kStrideBytes) != 0) return false;
    }
    return true;
  }
};

Kernel load_and_try(Lease& memory, int device, cuda::StreamHandle stream) {
  cuda::ModuleHandle module = nullptr;
  cuda::FunctionHandle function = nullptr;
  auto* trial = new (memory.data()) Trial;
  trial->prepare();
  std::string problem = FASTMOVE_CUDA_FAILURE(cuModuleLoadData, &module, kCopyRowsPtx);
  if (problem.empty()) {
    problem = FASTMOVE_CUDA_FAILURE(cuModuleGetFunction, &function, module, "copy_rows");
  }
  if (problem.empty()) problem = launch(function, trial->table, Trial::kRows, stream);
  if (!problem.empty()) return {nullptr, problem};
  try {
    FASTMOVE_CUDA(cuStreamSynchronize, stream);
  } catch (const cuda::Error&) {
    if (!cuda::drain(device, stream)) memory.condemn();
    throw;
  }
  if (!trial->is_right()) return {nullptr, "the kernel gave wrong values in its trial"};
  return {function, ""};
}

Kernel kernel_for(int device, cuda::StreamHandle stream, const Options& options) {
  static auto* mutex = new std::mutex;
  static auto* kernels = new std::map<int, Kernel>;
  std::lock_guard lock(*mutex);
  if (auto known = kernels->find(device); known != kernels->end()) return known->second;
  // A lack of memory may pass, so it is not remembered.
  Lease memory = lease_pinned(sizeof(Trial), device, options);
  std::string problem = why_out_of_reach(device, memory.kind());
  if (!problem.empty()) return {nullptr, problem};
  return (*kernels)[device] = load_and_try(memory, device, stream);
}

}  // namespace

std::string why_out_of_reach(int device, Block::Kind memory) {
  if (memory == Block::Kind::kPageable) return "no memory could be pinned";
  if (!cuda::device_has(device, cuda::kDeviceUnifiedAddressing)) {
    return "the device has no unified addresses";
  }
  if (memory == Block::Kind::kRegistered &&
      !cuda::device_has(device, cuda::kDeviceUsesRegisteredAddresses)) {
    return "the device cannot use the addresses of registered memory";
  }
  return "";
}

std::string launch_kernel(const cuda::Row* table, size_t count, int device,
                          cuda::StreamHandle stream, const Options& options) {
  Kernel kernel = kernel_for(device, stream, options);
  return kernel.function ? launch(kernel.function, table, count, stream) : kernel.problem;
}

}  // namespace fastmove
