#include "capture.h"

#include <algorithm>

namespace fastmove {

Capture::Capture(const std::vector<Piece>& pieces, size_t size, const cuda::CallerStreams& streams,
                 const Options& options, size_t deferred, Mapping* into)
    : copier_(options) {
  if (deferred > pieces.size()) throw std::invalid_argument("more is deferred than is copied");
  for (auto [device, caller] : streams) own_.try_emplace(device, device, caller);
  if (own_.empty()) return;
  int first = own_.begin()->first;
  lease_ = into ? into->pinned(size, first, options) : lease_growing(size, first, options);
  if (!lease_) return;

  const Piece* end = pieces.data() + pieces.size();
  try {
    for (auto& [device, stream] : own_) {
      if (queue(pieces.data(), end - deferred, device)) {
        cuda::Event held(device);
        held.record(stream.handle());
        held.hold_back(streams.at(device));
      }
      queue(end - deferred, end, device);
      copied_.try_emplace(device, device, /*sleeps=*/true).first->second.record(stream.handle());
    }
  } catch (...) {
    for (auto& [device, stream] : own_) {
      if (!stream.drain()) condemn();
    }
    throw;
  }
}

// Queues those of the pieces that are on the device, and returns whether there are any.
bool Capture::queue(const Piece* first, const Piece* last, int device) {
  std::vector<Copy> copies;
  for (const Piece* piece = first; piece != last; piece++) {
    for (size_t done = 0, part = 0; piece->device == device && done < piece->size; done += part) {
      part = std::min(piece->size - done, lease_.contiguous_from(piece->offset + done));
      if (part == 0) throw std::invalid_argument("a piece lies outside the block");
      copies.push_back({piece->address + done, data() + piece->offset + done, part});
    }
  }
  if (copies.empty()) return false;
  copier_.queue(std::move(copies), Direction::kToHost, device, own_.at(device).handle(),
                lease_.kind());
  return true;
}

void Capture::condemn() {
  lease_.condemn();
  copier_.condemn();
}

void Capture::hold_back(const cuda::CallerStreams& streams) const {
  for (auto [device, stream] : streams) {
    cuda::refuse_capture(device, stream);
    copied_.at(device).hold_back(stream);
  }
}

Capture::~Capture() {
  try {
    wait();
  } catch (const cuda::Error&) {
    condemn();
  }
}

void Capture::wait() const {
  for (const auto& [device, copied] : copied_) copied.wait();
}

}  // namespace fastmove
