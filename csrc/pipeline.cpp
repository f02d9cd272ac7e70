#include "pipeline.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <memory>
#include <optional>

#include "lanes.h"
#include "pages.h"
#include "ring.h"

namespace fastmove {
namespace {

constexpr size_t kBlockBytes = size_t{256} << 10;    // copied, then checksummed, within L2
constexpr size_t kDirectBytes = size_t{32} << 10;    // worth a system call of its own
constexpr size_t kBytesPerLane = size_t{384} << 10;  // worth starting a thread
constexpr size_t kHostChunkBytes = size_t{1} << 20;  // staged within cache

char* as_address(uint64_t offset) { return reinterpret_cast<char*>(offset); }

// What both directions share: the plan, the streams, the ring and the lanes. It lives on the
// heap, for the reason given in lanes.h.
class Pipeline {
 public:
  Pipeline(const Job& job, Medium& medium) : job_(job), medium_(medium) {
    size_t total_bytes = 0;
    for (const Piece& piece : job.pieces) {
      total_bytes += piece.size;
      if (piece.device != kHost && piece.size > 0 && !streams_.count(piece.device)) {
        streams_.try_emplace(piece.device, piece.device, job.streams.at(piece.device));
      }
    }
    lanes_ = medium.is_sequential()
                 ? 1
                 : std::clamp<size_t>(total_bytes / kBytesPerLane, 1, job.options.threads);
    size_t chunk_bytes = job.options.chunk_bytes;
    if (streams_.empty() && (!medium.is_memory() || total_bytes < 4 * lanes_ * chunk_bytes)) {
      chunk_bytes = std::min(chunk_bytes, kHostChunkBytes);
      if (lanes_ > 1) chunk_bytes = std::min(chunk_bytes, total_bytes / lanes_ + kDirectBytes);
    }
    plan_ = make_plan(job.pieces, job.gaps, chunk_bytes);
    segment_crcs_.resize(plan_.segments.size());
    lanes_ = std::clamp<size_t>(plan_.chunks.size(), 1, lanes_);

    if (!streams_.empty()) {
      size_t wanted = std::min(plan_.chunks.size(), std::max<size_t>(2 * lanes_, 4));
      ring_.emplace(wanted, streams_.begin()->first, job.options);
    } else if (!medium.is_memory()) {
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
        if (!stream.drain()) ring_->condemn();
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

  void queue_device_copies(const Chunk& chunk, Slot* slot, cuda::Direction direction) {
    if (streams_.empty()) return;
    std::map<int, cuda::Copies> by_device;
    for (size_t i = chunk.first; i < chunk.last; i++) {
      const Segment& segment = plan_.segments[i];
      if (segment.device == kHost) continue;
      by_device[segment.device].add(segment.address, slot->data() + segment.staged, segment.size);
    }
    for (auto& [device, copies] : by_device) {
      cuda::StreamHandle stream = streams_.at(device).handle();
      copies.queue(direction, device, stream, slot->lease().kind(), job_.options.batch_call);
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

 private:
  std::map<int, cuda::PrivateStream> streams_;
  std::optional<Ring> ring_;
  std::optional<Tickets> tickets_;
  std::vector<uint32_t> segment_crcs_;  // each written by the lane that has its chunk
  std::atomic<uint64_t> done_bytes_{0};
};

class Writer final : public Pipeline {
 public:
  using Pipeline::Pipeline;

  void write_late_seals() {
    for (const Chunk& chunk : plan_.chunks) {
      for (size_t i = chunk.first; i < chunk.last; i++) {
        const Segment& segment = plan_.segments[i];
        if (segment.role != Role::kSeal || is_known(segment.piece, chunk)) continue;
        char seal[kSealBytes];
        store_seal(seal, crc_of(segment.piece));
        medium_.write(segment.offset, seal, kSealBytes);
      }
    }
  }

 private:
  void run_lane(size_t lane, Tickets& tickets) override {
    std::deque<Slot*> free = slots_of(lane);
    std::deque<std::pair<const Chunk*, Slot*>> downloading;
    while (!tickets.cancelled()) {
      while (!free.empty()) {
        auto ticket = tickets.take();
        if (!ticket) break;
        queue_device_copies(plan_.chunks[*ticket], free.front(), cuda::Direction::kToHost);
        downloading.emplace_back(&plan_.chunks[*ticket], free.front());
        free.pop_front();
      }
      if (downloading.empty()) return;
      auto [chunk, slot] = downloading.front();
      downloading.pop_front();
      if (slot) slot->wait();
      emit(*chunk, slot ? slot->data() : nullptr);
      free.push_back(slot);
      report(lane, *chunk);
    }
  }

  // Assembles the chunk in place if the medium is memory, else in its slot.
  void emit(const Chunk& chunk, char* buffer) {
    for (size_t i = chunk.first; i < chunk.last; i++) {
      const Segment& segment = plan_.segments[i];
      char* to = medium_.is_memory() ? as_address(segment.offset) : buffer + segment.staged;
      if (segment.role == Role::kData) {
        if (medium_.is_memory() && to != segment.address && segment.size >= kDirectBytes) {
          prefault(to, segment.size);
        }
        copy_segment(i, to, segment.device == kHost ? segment.address : buffer + segment.staged);
      } else if (segment.role == Role::kSeal) {
        store_seal(to, is_known(segment.piece, chunk) ? crc_of(segment.piece) : 0);
      } else if (segment.address) {
        std::memcpy(to, segment.address, segment.size);
      } else {
        std::memset(to, 0, segment.size);
      }
    }
    if (!medium_.is_memory()) medium_.write(plan_.segments[chunk.first].offset, buffer, chunk.size);
  }

  // Whether a piece's CRC is complete when the chunk with its seal is assembled.
  bool is_known(size_t piece, const Chunk& chunk) const {
    return lanes_ == 1 || plan_.first_segment[piece] >= chunk.first;
  }

  static void store_seal(char* to, uint32_t crc) {
    for (size_t i = 0; i < kSealBytes; i++) to[i] = static_cast<char>(crc >> (8 * i));
  }
};

class Reader final : public Pipeline {
 public:
  using Pipeline::Pipeline;

 private:
  void run_lane(size_t lane, Tickets& tickets) override {
    std::deque<Slot*> slots = slots_of(lane);
    for (size_t turn = 0; auto ticket = tickets.take(); turn++) {
      const Chunk& chunk = plan_.chunks[*ticket];
      Slot* slot = slots[turn % slots.size()];
      if (slot) slot->wait();
      for (size_t i = chunk.first; i < chunk.last;) {
        i = fetch(i, chunk.last, slot ? slot->data() : nullptr);
      }
      queue_device_copies(chunk, slot, cuda::Direction::kToDevice);
      report(lane, chunk);
    }
    for (Slot* slot : slots) {
      if (slot) slot->wait();
    }
  }

  bool is_direct(const Segment& segment) const {
    return medium_.is_memory() ||
           (segment.role == Role::kData && segment.device == kHost && segment.size >= kDirectBytes);
  }

  // Reads one large segment to where it belongs, or a run of others through the slot with one
  // call. Returns the next segment.
  size_t fetch(size_t first, size_t end, char* buffer) {
    const std::vector<Segment>& segments = plan_.segments;
    auto target = [&](const Segment& segment) {
      return segment.device == kHost ? segment.address : buffer + segment.staged;
    };
    if (const Segment& segment = segments[first]; is_direct(segment)) {
      if (segment.role != Role::kData) return first + 1;
      char* to = target(segment);
      if (segment.device == kHost && segment.size >= kDirectBytes) prefault(to, segment.size);
      fill_segment(first, to, [&](size_t start, size_t size) {
        medium_.read(segment.offset + start, to + start, size);
      });
      return first + 1;
    }
    size_t last = first + 1;
    size_t size = segments[first].size;
    while (last < end && !is_direct(segments[last]) &&
           segments[last].offset == segments[first].offset + size) {
      size += segments[last++].size;
    }
    medium_.read(segments[first].offset, buffer + segments[first].staged, size);
    for (size_t i = first; i < last; i++) {
      if (segments[i].role != Role::kData) continue;
      copy_segment(i, target(segments[i]), buffer + segments[i].staged);
    }
    return last;
  }
};

}  // namespace

std::vector<uint32_t> write_pieces(const Job& job, Medium& sink) {
  if (!job.gaps.dense && !sink.is_memory()) {
    throw std::invalid_argument("only memory can be written in scattered places");
  }
  sink.reserve(job.gaps.begin, job.gaps.end - job.gaps.begin);
  try {
    auto writer = std::make_unique<Writer>(job, sink);
    std::vector<uint32_t> crcs = writer->run();
    if (job.gaps.seal_distance >= 0) writer->write_late_seals();
    return crcs;
  } catch (...) {
    sink.unreserve();
    throw;
  }
}

std::vector<uint32_t> read_pieces(const Job& job, Medium& source) {
  if (job.options.huge_pages) advise_huge_pages(job.pieces);
  return std::make_unique<Reader>(job, source)->run();
}

}  // namespace fastmove
