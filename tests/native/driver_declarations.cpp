// Compiles only if the declarations in cuda/driver.h agree with NVIDIA's headers.
#include <type_traits>

#include "cuda/driver.h"

namespace {

using namespace fastmove::cuda;

// Before cuda.h, whose macros rename functions.
#define X(name, version, ...) using Ours_##name = decltype(Driver::name);
FASTMOVE_DRIVER_FUNCTIONS(X)
#undef X

}  // namespace

#include <cudaTypedefs.h>

namespace {

// One of NVIDIA's types as driver.h spells it.
template <class T, class = void>
struct Spelling {
  using Type = T;
};
template <class T>
using Spelt = typename Spelling<T>::Type;

template <class T>
struct Spelling<T, std::enable_if_t<std::is_enum_v<T> && sizeof(T) == sizeof(int)>> {
  using Type = int;
};
template <class T>
struct Spelling<T*> {
  using Type = Spelt<T>*;
};
template <class Return, class... Parameters>
struct Spelling<Return(Parameters...)> {
  using Type = Spelt<Return>(Spelt<Parameters>...);
};
#define SPELL(theirs, ours) \
  template <>               \
  struct Spelling<theirs> { \
    using Type = ours;      \
  }
SPELL(CUcontext, ContextHandle);
SPELL(CUstream, StreamHandle);
SPELL(CUevent, EventHandle);
SPELL(CUmodule, ModuleHandle);
SPELL(CUfunction, FunctionHandle);

// A typedef exists only for the version that introduced its signature.
#define X(name, version, ...) \
  static_assert(std::is_same_v<Spelt<PFN_##name##_v##version>, Ours_##name>, #name);
FASTMOVE_DRIVER_FUNCTIONS(X)
#undef X

static_assert(kSuccess == CUDA_SUCCESS);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(kEventDisableTiming == CU_EVENT_DISABLE_TIMING);
static_assert(kHostPortable == CU_MEMHOSTALLOC_PORTABLE);
static_assert(kHostPortable == CU_MEMHOSTREGISTER_PORTABLE);
static_assert(kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kAttributeMemoryType == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
static_assert(kDeviceUnifiedAddressing == CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING);
static_assert(kDeviceUsesRegisteredAddresses ==
              CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM);
static_assert(kDeviceCanRegister == CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED);

}  // namespace
