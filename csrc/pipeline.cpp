#include "pipeline.h"

namespace fastmove {
namespace {

constexpr size_t kBytesPerLane = size_t{384} << 10;  // worth starting a thread
constexpr size_t kHostChunkBytes = size_t{1} << 20;  // staged within cache
constexpr size_t kHostWriteLanes = 4;   // they prepare chunks faster than one thread writes them
constexpr size_t kDirectReadLanes = 4;  // at least: they mostly wait for the disk

}  // namespace

Pipeline::Pipeline(const Job& job, Medium& medium, bool writing)
    : job_(job), medium_(medium), copier_(job.options) {
  size_t total_bytes = 0;
  for (const Piece& piece : job.pieces) {
    total_bytes += piece.size;
    if (writing && (piece.conversion || piece.device == kNowhere)) {
      throw std::invalid_argument("only a read can convert or drop bytes");
    }
    if (piece.device >= 0 && piece.size > 0 && !streams_.count(piece.device)) {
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
  // Aligned in a file, chunks are whole sectors, and fill the cache's largest pages.
  size_t to_border = writing && job.gaps.dense ? chunk_bytes - job.gaps.begin % chunk_bytes : 0;
  plan_ = make_plan(job.pieces, job.gaps, chunk_bytes, medium.is_plain_memory() ? 0 : to_border);
  segment_checks_.resize(plan_.segments.size());
  lanes_ = std::clamp<size_t>(plan_.chunks.size(), 1, lanes_);

  if (!streams_.empty()) {
    size_t wanted = std::min(plan_.chunks.size(), std::max<size_t>(2 * lanes_, 4));
    ring_.emplace(wanted, streams_.begin()->first, job.options);
  } else if (ordered) {
    ring_.emplace(medium.is_sequential() ? 2 * lanes_ - 1 : lanes_, kHost, job.options);
  }
  if (ring_) lanes_ = std::min(lanes_, ring_->size());
}

std::vector<Check> Pipeline::run() {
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
  std::vector<Check> checks(job_.pieces.size());
  for (size_t piece = 0; piece < checks.size(); piece++) checks[piece] = check_of(piece);
  return checks;
}

std::deque<Slot*> Pipeline::slots_of(size_t lane) {
  if (!ring_) return {nullptr};
  std::deque<Slot*> slots;
  for (size_t i = lane; i < ring_->size(); i += lanes_) slots.push_back(&(*ring_)[i]);
  return slots;
}

void Pipeline::queue_device_copies(const Chunk& chunk, Slot* slot, Direction direction) {
  if (streams_.empty()) return;
  std::map<int, std::vector<Copy>> by_device;
  for (size_t i = chunk.first; i < chunk.last; i++) {
    const Segment& segment = plan_.segments[i];
    if (segment.device < 0) continue;
    by_device[segment.device].push_back({segment.address, slot->data() + segment.staged,
                                         segment.conversion.converted(segment.size)});
  }
  for (auto& [device, copies] : by_device) {
    cuda::StreamHandle stream = streams_.at(device).handle();
    copier_.queue(std::move(copies), direction, device, stream, slot->lease().kind());
    slot->mark(device, stream);
  }
}

void Pipeline::report(size_t lane, const Chunk& chunk) {
  uint64_t done = done_bytes_ += chunk.size;
  if (lane == 0 && job_.poll) job_.poll(done);
}

Check Pipeline::check_of(size_t piece) const {
  uint32_t crc = 0;
  Check overflowed = 0;
  for (size_t first = plan_.first_segment[piece], i = first; i < plan_.last_segment[piece]; i++) {
    auto own = static_cast<uint32_t>(segment_checks_[i]);
    auto size = static_cast<int64_t>(plan_.segments[i].size);
    crc = job_.crc && i > first ? job_.crc.combine(crc, own, size) : own;
    overflowed |= segment_checks_[i] & kOverflowed;
  }
  return crc | overflowed;
}

}  // namespace fastmove
