// The part of the CUDA runtime API that PyTorch needs to allocate and copy tensors. It is a layer
// over the driver API: the two share handles and, for these calls, flags and error numbers.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <map>
#include <utility>

#include "machine.h"

using namespace cudasim;

#define TRY(call) \
  if (CUresult error = (call)) return report(error)
// The runtime binds a primary context to the thread on first use.
#define BOUND(call)     \
  TRY(bind(current())); \
  return report(call)

namespace {

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t report(CUresult result) {
  auto error = static_cast<cudaError_t>(result);
  if (error && error != cudaErrorNotReady) last_error = error;
  return error;
}

int current() { return contexts().empty() ? 0 : contexts().back(); }
CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// Each primary context is retained once and never released.
CUresult bind(int device) {
  Lock lock(mutex());
  static auto* retained = new std::map<int, CUcontext>;
  CUcontext& context = (*retained)[device];
  CUresult result = cuInit(0);
  if (!result && !context) result = cuDevicePrimaryCtxRetain(&context, device);
  return result ? result : cuCtxSetCurrent(context);
}

template <class T, class V>
cudaError_t give(T* out, V value) {
  *out = (T)value;
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }

cudaError_t cudaGetDeviceCount(int* devices) {
  *devices = 0;
  TRY(cuInit(0));
  return report(cuDeviceGetCount(devices));
}
cudaError_t cudaGetDevice(int* ordinal) {
  TRY(cuInit(0));
  return give(ordinal, current());
}
cudaError_t cudaSetDevice(int ordinal) { return report(bind(ordinal)); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  TRY(cuInit(0));
  TRY(cuDeviceGetName(properties->name, sizeof properties->name, device));
  properties->major = 9;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->unifiedAddressing = 1;
  properties->totalGlobalMem = device_capacity();
  for (int& extent : properties->maxGridSize) extent = 65535;
  for (int& extent : properties->maxThreadsDim) extent = 1024;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  TRY(cuInit(0));
  return report(cuDeviceGetAttribute(value, CUdevice_attribute(attribute), device));
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }
cudaError_t cudaDeviceSynchronize() { BOUND(cuCtxSynchronize()); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { BOUND(cuMemGetInfo(free, total)); }
cudaError_t cudaMalloc(void** address, size_t size) {
  *address = nullptr;
  BOUND(size ? cuMemAlloc(reinterpret_cast<CUdeviceptr*>(address), size) : CUDA_SUCCESS);
}
cudaError_t cudaFree(void* address) { BOUND(cuMemFree(address_of(address))); }
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned flags) {
  *address = nullptr;
  BOUND(size ? cuMemHostAlloc(address, size, flags) : CUDA_SUCCESS);
}
cudaError_t cudaFreeHost(void* address) { BOUND(cuMemFreeHost(address)); }
cudaError_t cudaHostRegister(void* address, size_t size, unsigned flags) {
  BOUND(cuMemHostRegister(address, size, flags));
}
cudaError_t cudaHostUnregister(void* address) { BOUND(cuMemHostUnregister(address)); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void* out[] = {&attributes->type, &attributes->device};
  TRY(cuInit(0));
  return report(cuPointerGetAttributes(2, wanted, out, address_of(address)));
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  BOUND(cuMemcpyAsync(address_of(to), address_of(from), size, stream));
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  BOUND(cuMemcpy(address_of(to), address_of(from), size));
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  BOUND(cuMemsetD8Async(address_of(to), value, size, stream));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  BOUND(cuCtxGetStreamPriorityRange(least, greatest));
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  BOUND(cuStreamCreate(stream, flags));
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return give(priority, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return report(cuStreamDestroy(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { BOUND(cuStreamSynchronize(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { BOUND(cuStreamQuery(stream)); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  BOUND(cuStreamWaitEvent(stream, event, flags));
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  CUstreamCaptureStatus found;
  TRY(bind(current()));
  TRY(cuStreamIsCapturing(stream, &found));
  return give(status, found);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  BOUND(cuEventCreate(event, flags));
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return report(cuEventDestroy(event)); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  BOUND(cuEventRecord(event, stream));
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return report(cuEventSynchronize(event)); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return report(cuEventQuery(event)); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return report(cuEventElapsedTime(milliseconds, start, end));
}

// Kernels do not run here: every launch is an error that PyTorch raises.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return report(CUDA_ERROR_NOT_SUPPORTED);
}
cudaError_t __cudaGetKernel(cudaKernel_t*, const void*) { return report(CUDA_ERROR_NOT_SUPPORTED); }
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) {
  return report(CUDA_ERROR_NOT_SUPPORTED);
}

}  // extern "C"
