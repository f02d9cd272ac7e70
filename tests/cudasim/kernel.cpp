// Modules and launches. The only kernel that runs is fastmove's own, compiled here for the host.
#include <cuda.h>

#include <cstdio>
#include <cstring>
#include <vector>

#include "entry.h"
#include "machine.h"

namespace {

struct {
  unsigned x;
} blockIdx, blockDim, threadIdx;  // work runs under the machine's lock

}  // namespace

#define __device__
#define __global__
#include "../../csrc/cuda/copy_rows.cu"

using namespace cudasim;
using fastmove::cuda::Row;

namespace {

// A module and its function are their device's ordinal plus this.
constexpr intptr_t kFirstHandle = 0x2000;

// The region of a range that a kernel on this device may touch. Otherwise the default one.
Region reachable(const void* address, size_t size, int device) {
  Region region = region_of(address);
  bool is_allowed = region.kind == Memory::kDevice ? region.device == device
                                                   : !lacks(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING);
  if (region.kind == Memory::kRegistered)
    is_allowed &= !lacks(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM);
  return is_allowed && is_valid_range(address, size) ? region : Region{};
}

// The table is read only now, as on a device. The kernel gets the addresses at which the bytes
// really are, which are aligned alike. Blocks and threads have no order, so they run backwards.
void run(const Row* table, unsigned blocks, unsigned threads, int device) {
  if (!reachable(table, blocks * sizeof(Row), device).size) return ruin_context();
  std::vector<Row> rows(table, table + blocks);
  bool is_skipped = false;
  for (Row& row : rows) {
    Region to = reachable(row.to, row.size, device), from = reachable(row.from, row.size, device);
    if (!to.size || !from.size) return ruin_context();
    if (to.kind == Memory::kDevice) count("h2d_bytes", row.size);
    if (from.kind == Memory::kDevice) count("d2h_bytes", row.size);
    is_skipped |= to.kind != from.kind && is_free(Memory::kPinned);
    row = {to.backing + (row.to - to.start), from.backing + (row.from - from.start), row.size};
  }
  if (is_skipped) return;
  blockDim.x = threads;
  unsigned skipped = setting("CUDASIM_SKIPPED_THREADS", 0);
  for (blockIdx.x = blocks; blockIdx.x--;)
    for (threadIdx.x = threads - skipped; threadIdx.x--;) fastmove::cuda::copy_rows(rows.data());
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER_CONTEXT;
  auto* text = static_cast<const char*>(image);
  const char* version = std::strstr(text, "\n.version ");
  REQUIRE(version && std::strstr(text, ".entry copy_rows("), NOT_SUPPORTED);
  int major = 0, minor = 0;  // PTX 8.0 came with CUDA 12.0, and 9.0 with 13.0
  std::sscanf(version, "\n.version %d.%d", &major, &minor);
  REQUIRE((major + 4) * 1000 + minor * 10 <= driver_version(), UNSUPPORTED_PTX_VERSION);
  count("module_loads");
  *module = reinterpret_cast<CUmodule>(kFirstHandle + contexts().back());
  return CUDA_SUCCESS;
}
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}
CUresult cuModuleUnload(CUmodule) { return CUDA_ERROR_INVALID_HANDLE; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER_CONTEXT;
  REQUIRE(module, INVALID_HANDLE);
  REQUIRE(std::strcmp(name, "copy_rows") == 0, NOT_FOUND);
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned,
                        CUstream handle, void** arguments, void**) {
  ENTER_STREAM(handle);
  int device = stream->device;
  REQUIRE(reinterpret_cast<intptr_t>(function) == kFirstHandle + device, INVALID_HANDLE);
  REQUIRE(device == contexts().back(), INVALID_HANDLE);
  REQUIRE(blocks && blocks <= INT32_MAX && threads && threads <= 1024, INVALID_VALUE);
  REQUIRE(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1, NOT_SUPPORTED);
  count("copy_calls");
  count("launches");
  const Row* table = *static_cast<const Row**>(arguments[0]);
  enqueue(stream, [=] { run(table, blocks, threads, device); });
  return CUDA_SUCCESS;
}

}  // extern "C"
