// The part of the CUDA driver API that the engine uses. It is declared here and resolved from
// libcuda.so.1 on first use, so building needs no toolkit and importing needs no GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace fastmove::cuda {

using Result = int;
using ContextHandle = struct OpaqueContext*;
using StreamHandle = struct OpaqueStream*;
using EventHandle = struct OpaqueEvent*;
using ModuleHandle = struct OpaqueModule*;
using FunctionHandle = struct OpaqueFunction*;
using Pointer = unsigned long long;

constexpr Result kSuccess = 0;

constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventBlockingSync = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr unsigned kHostPortable = 1;
constexpr int kCaptureModeRelaxed = 2;
constexpr int kAttributeMemoryType = 2;
constexpr int kDeviceUnifiedAddressing = 41;
constexpr int kDeviceUsesRegisteredAddresses = 91;
constexpr int kDeviceCanRegister = 99;

// Name, the CUDA version that introduced this signature, parameters. Asking for any other version
// may return a function with other parameters.
#define FASTMOVE_DRIVER_FUNCTIONS(X)                                                        \
  X(cuInit, 2000, unsigned)                                                                 \
  X(cuDriverGetVersion, 2020, int*)                                                         \
  X(cuGetErrorName, 6000, Result, const char**)                                             \
  X(cuDeviceGet, 2000, int*, int)                                                           \
  X(cuDeviceGetAttribute, 2000, int*, int, int)                                             \
  X(cuDevicePrimaryCtxRetain, 7000, ContextHandle*, int)                                    \
  X(cuCtxPushCurrent, 4000, ContextHandle)                                                  \
  X(cuCtxPopCurrent, 4000, ContextHandle*)                                                  \
  X(cuThreadExchangeStreamCaptureMode, 10010, int*)                                         \
  X(cuMemHostAlloc, 2020, void**, size_t, unsigned)                                         \
  X(cuMemFreeHost, 2000, void*)                                                             \
  X(cuMemHostRegister, 6050, void*, size_t, unsigned)                                       \
  X(cuMemHostUnregister, 4000, void*)                                                       \
  X(cuPointerGetAttributes, 7000, unsigned, int*, void**, Pointer)                          \
  X(cuMemcpyDtoHAsync, 3020, void*, Pointer, size_t, StreamHandle)                          \
  X(cuMemcpyHtoDAsync, 3020, Pointer, const void*, size_t, StreamHandle)                    \
  X(cuModuleLoadData, 2000, ModuleHandle*, const void*)                                     \
  X(cuModuleGetFunction, 2000, FunctionHandle*, ModuleHandle, const char*)                  \
  X(cuLaunchKernel, 4000, FunctionHandle, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, unsigned, StreamHandle, void**, void**)                                       \
  X(cuStreamCreate, 2000, StreamHandle*, unsigned)                                          \
  X(cuStreamSynchronize, 2000, StreamHandle)                                                \
  X(cuStreamWaitEvent, 3020, StreamHandle, EventHandle, unsigned)                           \
  X(cuStreamIsCapturing, 10000, StreamHandle, int*)                                         \
  X(cuEventCreate, 2000, EventHandle*, unsigned)                                            \
  X(cuEventDestroy, 4000, EventHandle)                                                      \
  X(cuEventRecord, 2000, EventHandle, StreamHandle)                                         \
  X(cuEventSynchronize, 2000, EventHandle)

struct Driver {
#define X(name, version, ...) Result (*name)(__VA_ARGS__) = nullptr;
  FASTMOVE_DRIVER_FUNCTIONS(X)
#undef X
  int version = 0;
  std::string problem;  // why the table cannot be used; empty if it can
};

class Error : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Loads the driver once. Never throws; see Driver::problem.
const Driver& probe_driver();
// The usable table. Throws if there is none, or in a child forked after it was loaded.
const Driver& driver();
bool forked_after_use();

// Names the function and its error, or is empty after success.
std::string failure(Result result, const char* function);
void check(Result result, const char* function);

#define FASTMOVE_CUDA(function, ...) \
  ::fastmove::cuda::check(::fastmove::cuda::driver().function(__VA_ARGS__), #function)
// For an optional call: gives the text of its failure instead of throwing.
#define FASTMOVE_CUDA_FAILURE(function, ...) \
  ::fastmove::cuda::failure(::fastmove::cuda::driver().function(__VA_ARGS__), #function)

}  // namespace fastmove::cuda
