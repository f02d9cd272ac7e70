// Loading, checking and launching the kernel in cuda/copy_rows.cu.
#pragma once

#include <string>

#include "cuda/row.h"
#include "pool.h"

namespace fastmove {

// Why a kernel on this device may not touch such host memory, or "". It has to be asked first:
// where a device cannot, as with registered memory on WSL2, the launch succeeds and the context is
// then ruined.
std::string why_out_of_reach(int device, Block::Kind memory);

// Queues one launch that makes all the copies, in no order. The table and the host's side of each
// row must be within reach, and stay as they are until the stream has passed the launch. Returns
// "", or else why nothing was queued.
//
// The first launch on each device loads the kernel and tries it, which waits for the stream.
// Thread-safe. The device's context must be current.
std::string launch_kernel(const cuda::Row* table, size_t count, int device,
                          cuda::StreamHandle stream, const Options& options);

}  // namespace fastmove
