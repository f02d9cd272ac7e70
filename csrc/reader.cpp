// Reading a job's pieces. Each byte is checksummed, and converted, while it is in the core's cache.
#include <cstring>
#include <memory>

#include "pages.h"
#include "pipeline.h"

namespace fastmove {
namespace {

class Reader final : public Pipeline {
 public:
  Reader(const Job& job, Medium& medium) : Pipeline(job, medium, false) {}

 private:
  // A lane's memory for one chunk. Bytes that cannot go straight to their place pass through
  // `scratch`, which for buffered reads is one block, and so stays in cache.
  struct Buffers {
    char* slot;
    char* scratch;
  };

  void run_lane(size_t lane, Tickets& tickets) override {
    std::deque<Slot*> slots = slots_of(lane);
    Lease scratch;
    if (!medium_.is_memory()) {
      size_t size = direct_ ? job_.options.chunk_bytes + 2 * kSectorBytes : kBlockBytes;
      scratch = lease_pageable(size, job_.options);
    }
    for (size_t turn = 0; auto ticket = tickets.take(); turn++) {
      const Chunk& chunk = plan_.chunks[*ticket];
      Slot* slot = slots[turn % slots.size()];
      if (slot) slot->wait();
      Buffers buffers{slot ? slot->data() : nullptr, scratch.data()};
      for (size_t i = chunk.first; i < chunk.last;) i = fetch(i, chunk.last, buffers);
      queue_device_copies(chunk, slot, Direction::kToDevice);
      report(lane, chunk);
    }
    for (Slot* slot : slots) {
      if (slot) slot->wait();
    }
  }

  // Reads one large segment, or a run of others with one call. Returns the next segment.
  size_t fetch(size_t first, size_t end, Buffers buffers) {
    const std::vector<Segment>& segments = plan_.segments;
    uint64_t offset = segments[first].offset;
    if (medium_.is_memory()) {
      deliver_from(first, medium_.address_of(offset), buffers);
      return first + 1;
    }
    if (goes_alone(segments[first])) {
      deliver(first, buffers, [&](size_t start, size_t size, char* place) {
        medium_.read(offset + start, place, size);
        return place;
      });
      return first + 1;
    }
    size_t last = first + 1, size = segments[first].size;
    while (last < end && !goes_alone(segments[last]) && segments[last].offset == offset + size &&
           (direct_ || size + segments[last].size <= kBlockBytes)) {
      size += segments[last++].size;
    }
    const char* run = buffers.scratch;
    if (direct_) {
      run = medium_.read_sectors(offset, buffers.scratch, size);
    } else {
      medium_.read(offset, buffers.scratch, size);
    }
    for (size_t i = first; i < last; i++) {
      deliver_from(i, run + (segments[i].offset - offset), buffers);
    }
    return last;
  }

  bool goes_alone(const Segment& segment) const {
    return segment.size >= kOwnCallBytes && !direct_;
  }

  void deliver_from(size_t index, const char* bytes, Buffers buffers) {
    deliver(index, buffers, [=](size_t start, size_t, char*) { return bytes + start; });
  }

  // Brings a segment to its place on the host, or in the slot. get(start, size, place) returns some
  // of its bytes, and may use that place to put them.
  template <class Get>
  void deliver(size_t index, Buffers buffers, Get get) {
    const Segment& segment = plan_.segments[index];
    Conversion conversion = segment.conversion;
    char* target = segment.device >= 0 ? buffers.slot + segment.staged : segment.address;
    if (segment.role != Role::kData || segment.device == kNowhere) target = nullptr;
    if (target && segment.device == kHost && segment.size >= kOwnCallBytes) {
      prefault(target, conversion.converted(segment.size));
    }
    move_in_blocks(index, [&](size_t start, size_t size) -> const char* {
      if (!target) return get(start, size, buffers.scratch);
      char* place = target + conversion.converted(start);
      const char* bytes = get(start, size, conversion ? buffers.scratch : place);
      if (conversion) {
        if (conversion.apply(place, bytes, size)) segment_checks_[index] = kOverflowed;
        return bytes;
      }
      if (bytes != place) std::memcpy(place, bytes, size);
      return place;
    });
  }

  const bool direct_ = medium_.is_direct();  // as it was planned; the medium may fall back
};

}  // namespace

std::vector<Check> read_pieces(const Job& job, Medium& source) {
  if (job.options.huge_pages) advise_huge_pages(job.pieces);
  if (!job.options.direct_io.has_value()) source.consider_other_readers(job.pieces);
  return std::make_unique<Reader>(job, source)->run();
}

}  // namespace fastmove
