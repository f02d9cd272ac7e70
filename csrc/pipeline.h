// What reading and writing a job share: the plan, the streams, the ring and the lanes.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <optional>

#include "copier.h"
#include "job.h"
#include "lanes.h"
#include "ring.h"

namespace fastmove {

constexpr size_t kBlockBytes = size_t{256} << 10;   // moved, then checksummed, within L2
constexpr size_t kOwnCallBytes = size_t{32} << 10;  // worth a system call of its own

// A pipeline has to live on the heap, for the reason given in lanes.h.
class Pipeline {
 public:
  Pipeline(const Job& job, Medium& medium, bool writing);
  virtual ~Pipeline() = default;

  std::vector<Check> run();

 protected:
  virtual void run_lane(size_t lane, Tickets& tickets) = 0;

  // The ring's slots that this lane owns, or a single null if the transfer needs no ring.
  std::deque<Slot*> slots_of(size_t lane);
  void queue_device_copies(const Chunk& chunk, Slot* slot, Direction direction);
  void report(size_t lane, const Chunk& chunk);
  Check check_of(size_t piece) const;

  // Moves a segment a block at a time through move(start, size), which returns the bytes to
  // checksum. Those should be what has arrived rather than its source: a tensor that another thread
  // is changing then still matches its checksum.
  template <class Move>
  void move_in_blocks(size_t index, Move move) {
    const Segment& segment = plan_.segments[index];
    uint32_t crc = 0;
    for (size_t start = 0; start < segment.size; start += kBlockBytes) {
      size_t size = std::min(kBlockBytes, segment.size - start);
      const char* bytes = move(start, size);
      if (job_.crc && segment.role == Role::kData) crc = job_.crc.update(crc, bytes, size);
    }
    segment_checks_[index] |= crc;
  }

  const Job& job_;
  Medium& medium_;
  Plan plan_;
  size_t lanes_;
  std::map<int, cuda::PrivateStream> streams_;
  std::optional<Ring> ring_;
  std::vector<Check> segment_checks_;  // each written by the lane that has its chunk

 private:
  Copier copier_;
  std::optional<Tickets> tickets_;
  std::atomic<uint64_t> done_bytes_{0};
};

}  // namespace fastmove
