#include "pipeline.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <memory>
#include <optional>

#include "copier.h"
#include "lanes.h"
#include "pages.h"
#include "ring.h"

namespace fastmove {
namespace {

constexpr size_t kBlockBytes = size_t{256} << 10;    // copied, then checksummed, within L2
constexpr size_t kOwnCallBytes = size_t{32} << 10;   // worth a system call of its own
constexpr size_t kBytesPerLane = size_t{384} << 10;  // worth starting a thread
constexpr size_t kHostChunkBytes = size_t{1} << 20;  // staged within cache
constexpr size_t kHostWriteLanes = 4;   // they prepare chunks faster than one thread writes them
constexpr size_t kDirectReadLanes = 4;  // at least: they mostly wait for the disk

char* as_address(uint64_t offset) { return reinterpret_cast<char*>(offset); }

// What both directions share: the plan, the streams, the ring and the lanes. It lives on the
// heap, for the reason given in lanes.h.
class Pipeline {
 public:
  Pipeline(const Job& job, Medium& medium, bool writing)
      : job_(job), medium_(medium), copier_(job.options) {
    size_t total_bytes = 0;
    for (const Piece& piece : job.pieces) {
      total_bytes += piece.size;
      if (piece.device != kHost && piece.size > 0 && !streams_.count(piece.device)) {
        streams_.try_emplace(piece.device, piece.device, job.streams.at(piece.device));
      }
    }
    bool direct = medium.is_direct(), ordered = writing && !medium.is_memory();
    size_t threads = job.options.threads;
    if (ordered && streams_.empty()) threads = std::min(threads, kHostWriteLanes);
    if (direct) threads = std::max<size_t>(threads, writing ? 2 : kDirectReadLanes);
    if (!writing && medium.is_sequential()) threads = 1;
    lanes_ = std::clamp<size_t>(total_bytes / kBytesPerLane, 1, threads);
    size_t chunk_bytes = job.options.chunk_bytes;
    if (streams_.empty() && !direct &&
        (!medium.is_memory() || total_bytes < 4 * lanes_ * chunk_bytes)) {
      chunk_bytes = std::min(chunk_bytes, kHostChunkBytes);
      if (lanes_ > 1) chunk_bytes = std::min(chunk_bytes, total_bytes / lanes_ + kOwnCallBytes);
    }
    // Aligned in the file, chunks are whole sectors, and fill the cache's largest pages.
    size_t to_border = ordered ? chunk_bytes - job.gaps.begin % chunk_bytes : 0;
    plan_ = make_plan(job.pieces, job.gaps, chunk_bytes, to_border);
    segment_crcs_.resize(plan_.segments.size());
    lanes_ = std::clamp<size_t>(plan_.chunks.size(), 1, lanes_);

    if (!streams_.empty()) {
      size_t wanted = std::min(plan_.chunks.size(), std::max<size_t>(2 * lanes_, 4));
      ring_.emplace(wanted, streams_.begin()->first, job.options);
    } else if (ordered && medium.is_sequential()) {
      ring_.emplace(2 * lanes_ - 1, kHost, job.options);
    } else if (ordered || !(medium.is_memory() || direct)) {
      ring_.emplace(lanes_, kHost, job.options);
    }
    if (ring_) lanes_ = std::min(lanes_, ring_->size());
  }
  virtual ~Pipeline() = default;

  std::vector<uint32_t> run() {
    tickets_.emplace(plan_.chunks.size());
    try {
      // Or every lane would spin on its first copy for as long as that work takes.
      for (auto& [device, stream] : streams_) stream.wait_for_caller();
      run_lanes(lanes_, *tickets_, [this](size_t lane) { run_lane(lane, *tickets_); });
    } catch (...) {
      for (auto& [device, stream] : streams_) {
        if (stream.drain()) continue;
        ring_->condemn();
        copier_.condemn();
      }
      throw;
    }
    std::vector<uint32_t> crcs(job_.pieces.size());
    for (size_t piece = 0; piece < crcs.size(); piece++) crcs[piece] = crc_of(piece);
    return crcs;
  }

 protected:
  virtual void run_lane(size_t lane, Tickets& tickets) = 0;

  // A single null when the transfer needs no ring.
  std::deque<Slot*> slots_of(size_t lane) {
    if (!ring_) return {nullptr};
    std::deque<Slot*> slots;
    for (size_t i = lane; i < ring_->size(); i += lanes_) slots.push_back(&(*ring_)[i]);
    return slots;
  }

  void queue_device_copies(const Chunk& chunk, Slot* slot, Direction direction) {
    if (streams_.empty()) return;
    std::map<int, std::vector<Copy>> by_device;
    for (size_t i = chunk.first; i < chunk.last; i++) {
      const Segment& segment = plan_.segments[i];
      if (segment.device == kHost) continue;
      by_device[segment.device].push_back(
          {segment.address, slot->data() + segment.staged, segment.size});
    }
    for (auto& [device, copies] : by_device) {
      cuda::StreamHandle stream = streams_.at(device).handle();
      copier_.queue(std::move(copies), direction, device, stream, slot->lease().kind());
      slot->mark(device, stream);
    }
  }

  // Fills `to` through fill(start, size), and checksums what arrived rather than its source: a
  // tensor that another thread is changing then still matches its checksum.
  template <class Fill>
  void fill_segment(size_t index, const char* to, Fill fill) {
    size_t size = plan_.segments[index].size;
    uint32_t crc = 0;
    for (size_t start = 0; start < size; start += kBlockBytes) {
      size_t part = std::min(kBlockBytes, size - start);
      fill(start, part);
      if (job_.crc) crc = job_.crc.update(crc, to + start, part);
    }
    segment_crcs_[index] = crc;
  }

  void copy_segment(size_t index, char* to, const char* from) {
    fill_segment(index, to, [&](size_t start, size_t size) {
      if (to != from) std::memcpy(to + start, from + start, size);
    });
  }

  uint32_t crc_of(size_t piece) const {
    size_t first = plan_.first_segment[piece];
    size_t last = plan_.last_segment[piece];
    if (!job_.crc || first == last) return 0;
    uint32_t crc = segment_crcs_[first];
    for (size_t i = first + 1; i < last; i++) {
      crc = job_.crc.combine(crc, segment_crcs_[i], static_cast<int64_t>(plan_.segments[i].size));
    }
    return crc;
  }

  void report(size_t lane, const Chunk& chunk) {
    uint64_t done = done_bytes_ += chunk.size;
    if (lane == 0 && job_.poll) job_.poll(done);
  }

  const Job& job_;
  Medium& medium_;
  Plan plan_;
  size_t lanes_;
  std::map<int, cuda::PrivateStream> streams_;
  std::optional<Ring> ring_;

 private:
  Copier copier_;
  std::optional<Tickets> tickets_;
  std::vector<uint32_t> segment_crcs_;  // each written by the lane that has its chunk
  std::atomic<uint64_t> done_bytes_{0};
};

// Memory is written in place, in any order.
class Writer : public Pipeline {
 public:
  Writer(const Job& job, Medium& medium) : Pipeline(job, medium, true) {}

  // A seal needs its piece's CRC, and so all the chunks up to its own.
  void store_seals(const Chunk& chunk, char* buffer) const {
    for (size_t i = chunk.first; job_.gaps.seal_distance >= 0 && i < chunk.last; i++) {
      const Segment& segment = plan_.segments[i];
      if (segment.role != Role::kSeal) continue;
      const Piece& piece = job_.pieces[segment.piece];
      uint64_t start = piece.offset + piece.size + static_cast<uint64_t>(job_.gaps.seal_distance);
      uint32_t crc = crc_of(segment.piece) >> 8 * (segment.offset - start);
      char* to = place_of(segment, buffer);
      for (size_t j = 0; j < segment.size; j++) to[j] = static_cast<char>(crc >> 8 * j);
    }
  }

  const std::vector<Chunk>& chunks() const { return plan_.chunks; }

 protected:
  void run_lane(size_t lane, Tickets& tickets) override {
    std::deque<Slot*> free = slots_of(lane);
    std::deque<std::pair<const Chunk*, Slot*>> downloading;
    while (!tickets.cancelled()) {
      while (!free.empty()) {
        auto ticket = tickets.take();
        if (!ticket) break;
        queue_device_copies(plan_.chunks[*ticket], free.front(), Direction::kToHost);
        downloading.emplace_back(&plan_.chunks[*ticket], free.front());
        free.pop_front();
      }
      if (downloading.empty()) return;
      auto [chunk, slot] = downloading.front();
      downloading.pop_front();
      assemble(*chunk, slot);
      free.push_back(slot);
      report(lane, *chunk);
    }
  }

  // In place if the medium is memory, else in the slot.
  void assemble(const Chunk& chunk, Slot* slot) {
    if (slot) slot->wait();
    char* buffer = slot ? slot->data() : nullptr;
    for (size_t i = chunk.first; i < chunk.last; i++) {
      const Segment& segment = plan_.segments[i];
      char* to = place_of(segment, buffer);
      if (segment.role == Role::kData) {
        if (medium_.is_memory() && to != segment.address && segment.size >= kOwnCallBytes) {
          prefault(to, segment.size);
        }
        copy_segment(i, to, segment.device == kHost ? segment.address : buffer + segment.staged);
      } else if (segment.address) {
        std::memcpy(to, segment.address, segment.size);
      } else {
        std::memset(to, 0, segment.size);
      }
    }
  }

 private:
  char* place_of(const Segment& segment, char* buffer) const {
    return medium_.is_memory() ? as_address(segment.offset) : buffer + segment.staged;
  }
};

// Files and streams are written in order, which some mounts insist on. Lanes take turns at a file,
// each with the chunk that is in its own cache. A stream is written by the calling thread alone,
// which helps to assemble chunks when it has nothing to write.
class OrderedWriter final : public Writer {
 public:
  OrderedWriter(const Job& job, Medium& medium)
      : Writer(job, medium), sequence_(plan_.chunks.size(), ring_->size()) {}

 private:
  void run_lane(size_t lane, Tickets&) override {
    try {
      work(lane);
    } catch (...) {
      sequence_.cancel();
      throw;
    }
  }

  void work(size_t lane) {
    size_t depth = streams_.empty() ? 1 : ring_->size() / lanes_;
    bool is_stream = medium_.is_sequential(), writes_all = is_stream && lane == 0;
    std::deque<size_t> downloading;
    for (;;) {
      while (writes_all && write_next(false)) continue;
      while (downloading.size() < depth) {
        auto item = sequence_.claim(!writes_all && downloading.empty());
        if (!item) break;
        queue_device_copies(plan_.chunks[*item], slot_of(*item), Direction::kToHost);
        downloading.push_back(*item);
      }
      if (downloading.empty()) {
        if (writes_all && write_next(true)) continue;
        return;
      }
      size_t item = downloading.front();
      downloading.pop_front();
      assemble(plan_.chunks[item], slot_of(item));
      if (is_stream) {
        sequence_.publish(item);
      } else if (sequence_.await_turn(item)) {
        write(lane, item);
      } else {
        return;
      }
    }
  }

  bool write_next(bool wait) {
    auto item = sequence_.front(wait);
    if (item) write(0, *item);
    return item.has_value();
  }

  void write(size_t lane, size_t item) {
    const Chunk& chunk = plan_.chunks[item];
    char* buffer = slot_of(item)->data();
    store_seals(chunk, buffer);
    medium_.write(plan_.segments[chunk.first].offset, buffer, chunk.size);
    sequence_.pop();
    report(lane, chunk);
  }

  Slot* slot_of(size_t item) { return &(*ring_)[item % ring_->size()]; }

  Sequence sequence_;
};

class Reader final : public Pipeline {
 public:
  Reader(const Job& job, Medium& medium) : Pipeline(job, medium, false) {}

 private:
  void run_lane(size_t lane, Tickets& tickets) override {
    std::deque<Slot*> slots = slots_of(lane);
    Lease sectors;
    if (direct_)
      sectors = lease_pageable(job_.options.chunk_bytes + 2 * kSectorBytes, job_.options);
    for (size_t turn = 0; auto ticket = tickets.take(); turn++) {
      const Chunk& chunk = plan_.chunks[*ticket];
      Slot* slot = slots[turn % slots.size()];
      if (slot) slot->wait();
      for (size_t i = chunk.first; i < chunk.last;) {
        i = fetch(i, chunk.last, slot ? slot->data() : nullptr, sectors.data());
      }
      queue_device_copies(chunk, slot, Direction::kToDevice);
      report(lane, chunk);
    }
    for (Slot* slot : slots) {
      if (slot) slot->wait();
    }
  }

  bool goes_alone(const Segment& segment) const {
    bool is_large = segment.role == Role::kData && segment.size >= kOwnCallBytes;
    return medium_.is_memory() || (is_large && segment.device == kHost && !direct_);
  }

  // Reads one large segment to where it belongs, or a run of others with one call: through the
  // slot, or for direct I/O through `sectors`. Returns the next segment.
  size_t fetch(size_t first, size_t end, char* buffer, char* sectors) {
    const std::vector<Segment>& segments = plan_.segments;
    auto target = [&](const Segment& segment) {
      return segment.device == kHost ? segment.address : buffer + segment.staged;
    };
    if (const Segment& segment = segments[first]; goes_alone(segment)) {
      if (segment.role != Role::kData) return first + 1;
      char* to = target(segment);
      if (segment.device == kHost && segment.size >= kOwnCallBytes) prefault(to, segment.size);
      fill_segment(first, to, [&](size_t start, size_t size) {
        medium_.read(segment.offset + start, to + start, size);
      });
      return first + 1;
    }
    size_t last = first + 1;
    size_t size = segments[first].size;
    while (last < end && !goes_alone(segments[last]) &&
           segments[last].offset == segments[first].offset + size) {
      size += segments[last++].size;
    }
    const char* run = sectors ? medium_.read_sectors(segments[first].offset, sectors, size)
                              : buffer + segments[first].staged;
    if (!sectors) medium_.read(segments[first].offset, buffer + segments[first].staged, size);
    for (size_t i = first; i < last; i++) {
      const Segment& segment = segments[i];
      if (segment.role != Role::kData) continue;
      char* to = target(segment);
      if (segment.device == kHost && segment.size >= kOwnCallBytes) prefault(to, segment.size);
      copy_segment(i, to, run + (segment.offset - segments[first].offset));
    }
    return last;
  }

  const bool direct_ = medium_.is_direct();  // as it was planned; the medium may fall back
};

}  // namespace

std::vector<uint32_t> write_pieces(const Job& job, Medium& sink) {
  if (!job.gaps.dense && !sink.is_memory()) {
    throw std::invalid_argument("only memory can be written in scattered places");
  }
  if (sink.is_memory()) {
    auto writer = std::make_unique<Writer>(job, sink);
    std::vector<uint32_t> crcs = writer->run();
    for (const Chunk& chunk : writer->chunks()) writer->store_seals(chunk, nullptr);
    return crcs;
  }
  sink.reserve(job.gaps.begin, job.gaps.end - job.gaps.begin);
  try {
    return std::make_unique<OrderedWriter>(job, sink)->run();
  } catch (...) {
    sink.unreserve();
    throw;
  }
}

std::vector<uint32_t> read_pieces(const Job& job, Medium& source) {
  if (job.options.huge_pages) advise_huge_pages(job.pieces);
  if (!job.options.direct_io.has_value()) source.consider_other_readers(job.pieces);
  return std::make_unique<Reader>(job, source)->run();
}

}  // namespace fastmove
