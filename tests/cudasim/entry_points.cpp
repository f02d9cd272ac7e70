// Looking up driver functions by name and version. The versions are those of cudaTypedefs.h.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>

#include "machine.h"

namespace {

struct Entry {
  const char* name;
  int since;
  void* function;
};

#define ENTRY(name, since) {#name, since, (void*)name}
#define REVISED(name, since) {#name, since, (void*)name##_v2}

// What a driver of version `driver` answers when asked for `name` as it was in `version`.
CUdriverProcAddressQueryResult look_up(const char* name, int version, int driver, void** function) {
  static const Entry entries[] = {ENTRY(cuInit, 2000),
                                  ENTRY(cuDriverGetVersion, 2020),
                                  ENTRY(cuGetErrorName, 6000),
                                  ENTRY(cuGetErrorString, 6000),
                                  ENTRY(cuDeviceGetCount, 2000),
                                  ENTRY(cuDeviceGet, 2000),
                                  ENTRY(cuDeviceGetName, 2000),
                                  ENTRY(cuDeviceGetAttribute, 2000),
                                  ENTRY(cuDevicePrimaryCtxRetain, 7000),
                                  ENTRY(cuDevicePrimaryCtxRelease, 7000),
                                  ENTRY(cuDevicePrimaryCtxGetState, 7000),
                                  ENTRY(cuCtxGetCurrent, 4000),
                                  ENTRY(cuCtxPushCurrent, 2000),
                                  ENTRY(cuCtxPopCurrent, 2000),
                                  ENTRY(cuCtxSetCurrent, 4000),
                                  ENTRY(cuCtxGetDevice, 2000),
                                  ENTRY(cuCtxSynchronize, 2000),
                                  ENTRY(cuCtxGetStreamPriorityRange, 5050),
                                  ENTRY(cuMemGetInfo, 3020),
                                  ENTRY(cuMemAlloc, 3020),
                                  ENTRY(cuMemFree, 3020),
                                  ENTRY(cuMemHostAlloc, 2020),
                                  ENTRY(cuMemAllocHost, 3020),
                                  ENTRY(cuMemFreeHost, 2000),
                                  ENTRY(cuMemHostRegister, 4000),
                                  ENTRY(cuMemHostUnregister, 4000),
                                  ENTRY(cuMemHostGetDevicePointer, 3020),
                                  ENTRY(cuMemGetAddressRange, 3020),
                                  ENTRY(cuPointerGetAttribute, 4000),
                                  ENTRY(cuPointerGetAttributes, 7000),
                                  ENTRY(cuMemcpy, 4000),
                                  ENTRY(cuMemcpyDtoH, 3020),
                                  ENTRY(cuMemcpyHtoD, 3020),
                                  ENTRY(cuMemcpyAsync, 4000),
                                  ENTRY(cuMemcpyDtoHAsync, 3020),
                                  ENTRY(cuMemcpyHtoDAsync, 3020),
                                  ENTRY(cuMemcpyDtoDAsync, 3020),
                                  ENTRY(cuMemsetD8Async, 3020),
                                  ENTRY(cuStreamCreate, 2000),
                                  ENTRY(cuStreamCreateWithPriority, 5050),
                                  ENTRY(cuStreamDestroy, 2000),
                                  ENTRY(cuStreamGetCtx, 9020),
                                  ENTRY(cuStreamSynchronize, 2000),
                                  ENTRY(cuStreamQuery, 2000),
                                  ENTRY(cuStreamWaitEvent, 3020),
                                  ENTRY(cuStreamBeginCapture, 10010),
                                  ENTRY(cuStreamEndCapture, 10000),
                                  ENTRY(cuStreamIsCapturing, 10000),
                                  ENTRY(cuThreadExchangeStreamCaptureMode, 10010),
                                  ENTRY(cuEventCreate, 2000),
                                  ENTRY(cuEventDestroy, 2000),
                                  ENTRY(cuEventRecord, 2000),
                                  ENTRY(cuEventSynchronize, 2000),
                                  ENTRY(cuEventQuery, 2000),
                                  ENTRY(cuEventElapsedTime, 2000),
                                  ENTRY(cuModuleLoadData, 2000),
                                  ENTRY(cuModuleLoadDataEx, 2010),
                                  ENTRY(cuModuleUnload, 2000),
                                  ENTRY(cuModuleGetFunction, 2000),
                                  ENTRY(cuLaunchKernel, 4000),
                                  ENTRY(cuGetProcAddress, 12000),

                                  // Changed signatures come after the ones that they replace. Null
                                  // is one that is not simulated.
                                  REVISED(cuCtxGetDevice, 13000),
                                  REVISED(cuCtxSynchronize, 13000),
                                  {"cuStreamGetCtx", 12050, nullptr}};
  bool known = false;
  *function = nullptr;
  for (const Entry& entry : entries) {
    if (std::strcmp(entry.name, name) != 0 || entry.since > driver) continue;
    known = entry.function;
    if (entry.since <= version) *function = entry.function;
  }
  if (*function) return CU_GET_PROC_ADDRESS_SUCCESS;
  return known ? CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
}

}  // namespace

extern "C" {

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  int driver = cudasim::driver_version();
  if (version > driver) return CUDA_ERROR_INVALID_VALUE;
  auto result = look_up(name, version, driver, function);
  if (status) *status = result;
  return CUDA_SUCCESS;
}

// The runtime always sees a current driver, so that PyTorch runs whatever CUDASIM_DRIVER_VERSION
// says.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  auto result = look_up(name, version, CUDA_VERSION, function);
  if (status) *status = static_cast<cudaDriverEntryPointQueryResult>(result);
  return cudaSuccess;
}

}  // extern "C"
