// What each function of the driver API checks on entry.
#pragma once

#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error
#define ENTER         \
  Lock lock(mutex()); \
  if (CUresult error = admit(__func__)) return error
#define ENTER_DEVICE(device) \
  ENTER;                     \
  REQUIRE(is_device(device), INVALID_DEVICE)
#define ENTER_CONTEXT                            \
  ENTER;                                         \
  REQUIRE(!contexts().empty(), INVALID_CONTEXT); \
  REQUIRE(is_active(contexts().back()), CONTEXT_IS_DESTROYED)
// These declare `stream` and `event`.
#define FIND_STREAM(handle)                                \
  Stream* stream = find_stream(handle, contexts().back()); \
  REQUIRE(stream, INVALID_HANDLE)
#define FIND_EVENT(handle)           \
  Event* event = find_event(handle); \
  REQUIRE(event, INVALID_HANDLE)
#define ENTER_STREAM(handle) \
  ENTER_CONTEXT;             \
  FIND_STREAM(handle);       \
  REQUIRE(!stream->capturing, STREAM_CAPTURE_UNSUPPORTED)
