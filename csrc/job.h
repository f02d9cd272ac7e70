// Moving pieces to or from a medium, chunk by chunk, on several threads.
//
// Each thread (a lane) owns a few slots of the ring. While a device copy fills or empties one, the
// lane moves another to or from the medium, and checksums the bytes while they are in cache. A
// file or a stream gets its chunks in order.
#pragma once

#include <functional>
#include <vector>

#include "checksum.h"
#include "cuda/handles.h"
#include "medium.h"
#include "options.h"
#include "plan.h"

namespace fastmove {

struct Job {
  std::vector<Piece> pieces;
  Gaps gaps;
  cuda::CallerStreams streams;
  Crc32 crc;  // unset to skip checksums
  Options options;
  // Called on the calling thread between chunks with the bytes moved so far. Throwing cancels.
  std::function<void(uint64_t)> poll;
};

// A piece's CRC (zero without `crc`), plus this if its conversion made a finite value infinite.
using Check = uint64_t;
constexpr Check kOverflowed = Check{1} << 32;

// Both return each piece's check. Device copies start after the work queued on the caller's
// streams. Whether they return or throw, no thread or copy is left running. If `poll` can switch
// stacks, the job and the medium must be on the heap.
std::vector<Check> write_pieces(const Job& job, Medium& sink);
std::vector<Check> read_pieces(const Job& job, Medium& source);

}  // namespace fastmove
