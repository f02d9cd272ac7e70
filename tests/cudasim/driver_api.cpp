// The part of the CUDA driver API that a copy engine needs. A call fails wherever cuda.h says
// that it may, so all work on memory and streams needs a current context.
#include <cuda.h>

#include <chrono>
#include <cstdio>
#include <utility>

#include "entry.h"
#include "machine.h"

using namespace cudasim;

namespace {

constexpr intptr_t kFirstContext = 0x1000;

int current() { return contexts().back(); }
bool is_device(intptr_t ordinal) { return ordinal >= 0 && ordinal < device_count(); }
CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(kFirstContext + device); }
intptr_t ordinal_of(CUcontext context) {
  return reinterpret_cast<intptr_t>(context) - kFirstContext;
}
void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }
bool is_mapped(CUdeviceptr address) {
  return region_of(pointer(address)).kind != Memory::kPageable;
}
CUresult check(bool ok, CUresult error = CUDA_ERROR_INVALID_VALUE) {
  return ok ? CUDA_SUCCESS : error;
}

template <class T, class V>
CUresult give(T* out, V value) {
  if (out) *out = (T)value;
  return check(out);
}

template <class T>
CUresult give_memory(T* address, Memory kind, size_t size) {
  REQUIRE(size, INVALID_VALUE);
  void* start = allocate(kind, current(), size);
  return start ? give(address, start) : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult give_attribute(void* out, CUpointer_attribute attribute, Region region) {
  bool known = region.kind != Memory::kPageable;
  int type = region.kind == Memory::kDevice ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return give((CUcontext*)out, known ? context_of(region.device) : nullptr);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give((unsigned*)out, known ? type : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return give((bool*)out, false);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return give((int*)out, region.device);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return give((void**)out, region.start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return give((size_t*)out, region.size);
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

// A pageable source is staged before the call returns. Of copies to the host, only one from a
// device into pinned memory is asynchronous. A blocking call also waits for any use of pinned
// memory.
CUresult copy_one(void* to, const void* from, size_t size, Stream* stream, bool blocking = false) {
  count("copy_calls");
  if (size == 0) return CUDA_SUCCESS;
  REQUIRE(is_valid_range(to, size) && is_valid_range(from, size), INVALID_VALUE);
  Memory target = region_of(to).kind, source = region_of(from).kind;
  bool staged = target == Memory::kDevice && source == Memory::kPageable;
  bool waits = target == Memory::kDevice
                   ? blocking && !staged && source != Memory::kDevice
                   : blocking || target == Memory::kPageable || source != Memory::kDevice;
  Mark end = copy(to, from, size, stream, staged);
  if (waits) host_wait(end);
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned flags) {
  Lock lock(mutex());
  return flags ? CUDA_ERROR_INVALID_VALUE : initialize();
}
CUresult cuDriverGetVersion(int* version) { return give(version, driver_version()); }
CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAME(suffix)  \
  case CUDA_##suffix: \
    return give(name, "CUDA_" #suffix)
  switch (error) {
    NAME(SUCCESS);
    NAME(ERROR_INVALID_VALUE);
    NAME(ERROR_OUT_OF_MEMORY);
    NAME(ERROR_NOT_INITIALIZED);
    NAME(ERROR_DEINITIALIZED);
    NAME(ERROR_STUB_LIBRARY);
    NAME(ERROR_NO_DEVICE);
    NAME(ERROR_INVALID_DEVICE);
    NAME(ERROR_INVALID_CONTEXT);
    NAME(ERROR_ECC_UNCORRECTABLE);
    NAME(ERROR_UNSUPPORTED_PTX_VERSION);
    NAME(ERROR_OPERATING_SYSTEM);
    NAME(ERROR_INVALID_HANDLE);
    NAME(ERROR_ILLEGAL_STATE);
    NAME(ERROR_NOT_FOUND);
    NAME(ERROR_NOT_READY);
    NAME(ERROR_ILLEGAL_ADDRESS);
    NAME(ERROR_CONTEXT_IS_DESTROYED);
    NAME(ERROR_ASSERT);
    NAME(ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    NAME(ERROR_HOST_MEMORY_NOT_REGISTERED);
    NAME(ERROR_LAUNCH_FAILED);
    NAME(ERROR_NOT_PERMITTED);
    NAME(ERROR_NOT_SUPPORTED);
    NAME(ERROR_STREAM_CAPTURE_UNSUPPORTED);
    NAME(ERROR_UNKNOWN);
    default:
      give(name, nullptr);
      return CUDA_ERROR_INVALID_VALUE;
  }
}
CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

CUresult cuDeviceGetCount(int* devices) {
  ENTER;
  return give(devices, device_count());
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER_DEVICE(ordinal);
  return give(device, ordinal);
}
CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  ENTER_DEVICE(device);
  return check(size > 0 && std::snprintf(name, size, "Simulated CUDA device"));
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ENTER_DEVICE(device);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
      return give(value, !lacks(attribute));
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
      return give(value, 3);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, 9);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, 132);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return give(value, 32);
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return give(value, 1024);
    default:
      return give(value, 0);
  }
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER_DEVICE(device);
  retain(device);
  return give(context, context_of(device));
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  ENTER_DEVICE(device);
  return check(release(device), CUDA_ERROR_INVALID_CONTEXT);
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  ENTER_DEVICE(device);
  give(flags, 0);
  return give(active, is_active(device));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  ENTER;
  return give(context, contexts().empty() ? nullptr : context_of(current()));
}
CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER;
  REQUIRE(is_device(ordinal_of(context)), INVALID_CONTEXT);
  contexts().push_back(ordinal_of(context));
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER;
  REQUIRE(!contexts().empty(), INVALID_CONTEXT);
  give(context, context_of(current()));
  contexts().pop_back();
  return CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  ENTER;
  REQUIRE(!context || is_device(ordinal_of(context)), INVALID_CONTEXT);
  if (!contexts().empty()) contexts().pop_back();
  if (context) contexts().push_back(ordinal_of(context));
  return CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* device) {
  ENTER_CONTEXT;
  return give(device, current());
}
CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext context) {
  if (!context) return cuCtxGetDevice(device);
  ENTER;
  REQUIRE(is_device(ordinal_of(context)), INVALID_CONTEXT);
  return give(device, ordinal_of(context));
}
CUresult cuCtxSynchronize() {
  ENTER_CONTEXT;
  host_wait_device(current());
  return CUDA_SUCCESS;
}
CUresult cuCtxSynchronize_v2(CUcontext context) {
  if (!context) return cuCtxSynchronize();
  ENTER;
  REQUIRE(is_device(ordinal_of(context)), INVALID_CONTEXT);
  host_wait_device(ordinal_of(context));
  return CUDA_SUCCESS;
}
CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  ENTER_CONTEXT;
  give(least, 0);
  give(greatest, -5);
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  ENTER_CONTEXT;
  give(total, device_capacity());
  return give(free, device_capacity() - device_used(current()));
}
CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  ENTER_CONTEXT;
  return give_memory(address, Memory::kDevice, size);
}
CUresult cuMemFree(CUdeviceptr address) {
  ENTER_CONTEXT;
  return check(!address || discard(Memory::kDevice, pointer(address)));
}
CUresult cuMemHostAlloc(void** address, size_t size, unsigned) {
  ENTER_CONTEXT;
  return give_memory(address, Memory::kPinned, size);
}
CUresult cuMemAllocHost(void** address, size_t size) {
  ENTER_CONTEXT;
  return give_memory(address, Memory::kPinned, size);
}
CUresult cuMemFreeHost(void* address) {
  ENTER_CONTEXT;
  return check(!address || discard(Memory::kPinned, address));
}
CUresult cuMemHostRegister(void* address, size_t size, unsigned flags) {
  ENTER_CONTEXT;
  return pin(current(), address, size, flags & CU_MEMHOSTREGISTER_READ_ONLY);
}
CUresult cuMemHostUnregister(void* address) {
  ENTER_CONTEXT;
  REQUIRE(is_mapped((CUdeviceptr)address), HOST_MEMORY_NOT_REGISTERED);
  return check(discard(Memory::kRegistered, address));
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr* mapped, void* address, unsigned) {
  ENTER_CONTEXT;
  Memory kind = region_of(address).kind;
  REQUIRE(kind == Memory::kPinned || kind == Memory::kRegistered, INVALID_VALUE);
  return give(mapped, address);
}
CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  ENTER_CONTEXT;
  REQUIRE(is_mapped(address), NOT_FOUND);
  give(start, region_of(pointer(address)).start);
  give(size, region_of(pointer(address)).size);
  return CUDA_SUCCESS;
}
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER;
  REQUIRE(is_mapped(address), INVALID_VALUE);
  return give_attribute(out, attribute, region_of(pointer(address)));
}
CUresult cuPointerGetAttributes(unsigned wanted, CUpointer_attribute* attributes, void** out,
                                CUdeviceptr address) {
  ENTER;
  for (unsigned i = 0; i < wanted; i++)
    if (CUresult error = give_attribute(out[i], attributes[i], region_of(pointer(address))))
      return error;
  return CUDA_SUCCESS;
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  ENTER_STREAM(nullptr);
  return copy_one(pointer(to), pointer(from), size, stream, true);
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  ENTER_STREAM(nullptr);
  REQUIRE(!size || is_mapped(from), INVALID_VALUE);
  return copy_one(to, pointer(from), size, stream, true);
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  ENTER_STREAM(nullptr);
  REQUIRE(!size || is_mapped(to), INVALID_VALUE);
  return copy_one(pointer(to), from, size, stream, true);
}
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle) {
  ENTER_STREAM(handle);
  return copy_one(pointer(to), pointer(from), size, stream);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream handle) {
  ENTER_STREAM(handle);
  REQUIRE(!size || is_mapped(from), INVALID_VALUE);
  return copy_one(to, pointer(from), size, stream);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream handle) {
  ENTER_STREAM(handle);
  REQUIRE(!size || is_mapped(to), INVALID_VALUE);
  return copy_one(pointer(to), from, size, stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle) {
  ENTER_STREAM(handle);
  REQUIRE(!size || (is_mapped(to) && is_mapped(from)), INVALID_VALUE);
  return copy_one(pointer(to), pointer(from), size, stream);
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream handle) {
  ENTER_STREAM(handle);
  REQUIRE(!size || (is_mapped(to) && is_valid_range(pointer(to), size)), INVALID_VALUE);
  if (size) fill(pointer(to), value, size, stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  ENTER_CONTEXT;
  REQUIRE(flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
  return give(handle, create_stream(current(), flags == CU_STREAM_DEFAULT));
}
CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int) {
  return cuStreamCreate(handle, flags);
}
CUresult cuStreamDestroy(CUstream handle) {
  ENTER;
  return check(destroy_stream(handle), CUDA_ERROR_INVALID_HANDLE);
}
CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  ENTER_CONTEXT;
  FIND_STREAM(handle);
  return give(context, context_of(stream->device));
}
CUresult cuStreamSynchronize(CUstream handle) {
  ENTER_STREAM(handle);
  host_wait(stream);
  return context_error();
}
CUresult cuStreamQuery(CUstream handle) {
  ENTER_STREAM(handle);
  return check(poll({stream, stream->queued}), CUDA_ERROR_NOT_READY);
}
CUresult cuStreamWaitEvent(CUstream handle, CUevent awaited, unsigned flags) {
  ENTER_STREAM(handle);
  FIND_EVENT(awaited);
  REQUIRE(flags == CU_EVENT_WAIT_DEFAULT, INVALID_VALUE);
  enqueue(stream, nullptr, event->mark);
  return CUDA_SUCCESS;
}

// Nothing is captured: the stream only reports the state, and refuses work while it lasts.
CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode) {
  ENTER_STREAM(handle);
  REQUIRE(handle && handle != CU_STREAM_LEGACY, STREAM_CAPTURE_UNSUPPORTED);
  stream->capturing = true;
  return CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  ENTER_CONTEXT;
  FIND_STREAM(handle);
  give(graph, nullptr);
  return check(std::exchange(stream->capturing, false), CUDA_ERROR_ILLEGAL_STATE);
}
CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  ENTER_CONTEXT;
  FIND_STREAM(handle);
  return give(status,
              stream->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  ENTER;
  thread_local CUstreamCaptureMode held = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::swap(held, *mode);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  ENTER_CONTEXT;
  Event* event = create_event(current(), !(flags & CU_EVENT_DISABLE_TIMING));
  event->sleeps = flags & CU_EVENT_BLOCKING_SYNC;
  return give(handle, event);
}
CUresult cuEventDestroy(CUevent handle) {
  ENTER;
  return check(destroy_event(handle), CUDA_ERROR_INVALID_HANDLE);
}
CUresult cuEventRecord(CUevent recorded, CUstream handle) {
  ENTER_STREAM(handle);
  FIND_EVENT(recorded);
  REQUIRE(event->device == stream->device, INVALID_HANDLE);
  event->mark = enqueue(stream, nullptr);
  event->recorded_ms = std::chrono::steady_clock::now().time_since_epoch() /
                       std::chrono::duration<double, std::milli>(1);
  return CUDA_SUCCESS;
}
CUresult cuEventSynchronize(CUevent handle) {
  ENTER;
  FIND_EVENT(handle);
  host_wait(event->mark, !event->sleeps);
  return context_error();
}
CUresult cuEventQuery(CUevent handle) {
  ENTER;
  FIND_EVENT(handle);
  return check(poll(event->mark), CUDA_ERROR_NOT_READY);
}
CUresult cuEventElapsedTime(float* milliseconds, CUevent first, CUevent last) {
  ENTER;
  Event *start = find_event(first), *end = find_event(last);
  for (Event* event : {start, end})
    REQUIRE(event && event->timed && event->mark.stream, INVALID_HANDLE);
  REQUIRE(reached(start->mark) && reached(end->mark), NOT_READY);
  return give(milliseconds, end->recorded_ms - start->recorded_ms);
}

}  // extern "C"
