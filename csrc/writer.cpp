// Writing a job's pieces: to memory in any order, and to a file or a stream in order.
#include <cstring>
#include <memory>

#include "pages.h"
#include "pipeline.h"

namespace fastmove {
namespace {

// Memory is written in place, in any order.
class Writer : public Pipeline {
 public:
  Writer(const Job& job, Medium& medium) : Pipeline(job, medium, true) {}

  std::vector<Check> run_unordered() {
    std::vector<Check> checks = run();
    for (const Chunk& chunk : plan_.chunks) {
      for_each_seal(chunk, /*straddling=*/true, [&](const Segment& seal, const char* bytes) {
        medium_.write(seal.offset, bytes, seal.size);
      });
    }
    return checks;
  }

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
      uint64_t offset = plan_.segments[chunk->first].offset;
      medium_.open_range(offset, chunk->size);
      assemble(*chunk, slot);
      medium_.close_range(offset, chunk->size);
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
        if (medium_.is_plain_memory() && to != segment.address && segment.size >= kOwnCallBytes) {
          prefault(to, segment.size);
        }
        const char* from = segment.device == kHost ? segment.address : buffer + segment.staged;
        move_in_blocks(i, [&](size_t start, size_t size) {
          if (to != from) std::memcpy(to + start, from + start, size);
          return to + start;
        });
      } else if (segment.address) {
        std::memcpy(to, segment.address, segment.size);
      } else {
        std::memset(to, 0, segment.size);
      }
    }
    store_seals(chunk, buffer, /*straddling=*/false);
  }

  void store_seals(const Chunk& chunk, char* buffer, bool straddling) const {
    for_each_seal(chunk, straddling, [&](const Segment& seal, const char* bytes) {
      std::memcpy(place_of(seal, buffer), bytes, seal.size);
    });
  }

 private:
  // A seal needs its piece's CRC. A straddling piece began in an earlier chunk, so that is known
  // only once all the chunks up to this one are done.
  template <class Store>
  void for_each_seal(const Chunk& chunk, bool straddling, Store store) const {
    for (size_t i = chunk.first; job_.gaps.seal_distance >= 0 && i < chunk.last; i++) {
      const Segment& seal = plan_.segments[i];
      if (seal.role != Role::kSeal) continue;
      if ((plan_.first_segment[seal.piece] < chunk.first) != straddling) continue;
      const Piece& piece = job_.pieces[seal.piece];
      uint64_t start = piece.offset + piece.size + static_cast<uint64_t>(job_.gaps.seal_distance);
      Check crc = check_of(seal.piece);
      char bytes[kSealBytes];
      for (size_t j = 0; j < kSealBytes; j++) bytes[j] = static_cast<char>(crc >> 8 * j);
      store(seal, bytes + (seal.offset - start));
    }
  }

  char* place_of(const Segment& segment, char* buffer) const {
    return medium_.is_memory() ? medium_.address_of(segment.offset) : buffer + segment.staged;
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
    store_seals(chunk, buffer, /*straddling=*/true);
    medium_.write(plan_.segments[chunk.first].offset, buffer, chunk.size);
    sequence_.pop();
    report(lane, chunk);
  }

  Slot* slot_of(size_t item) { return &(*ring_)[item % ring_->size()]; }

  Sequence sequence_;
};

}  // namespace

std::vector<Check> write_pieces(const Job& job, Medium& sink) {
  if (!job.gaps.dense && !sink.is_plain_memory()) {
    throw std::invalid_argument("only memory can be written in scattered places");
  }
  if (sink.is_memory()) return std::make_unique<Writer>(job, sink)->run_unordered();
  sink.reserve(job.gaps.begin, job.gaps.end - job.gaps.begin);
  try {
    return std::make_unique<OrderedWriter>(job, sink)->run();
  } catch (...) {
    sink.unreserve();
    throw;
  }
}

}  // namespace fastmove
