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

// Those of the pieces that are on the device.
std::vector<Copy> Capture::copies_for(const Piece* first, const Piece* last, int device) const {
  std::vector<Copy> copies;
  for (const Piece* piece = first; piece != last; piece++) {
    for (size_t done = 0, part = 0; piece->device == device && done < piece->size; done += part) {
      part = std::min(piece->size - done, lease_.contiguous_from(piece->offset + done));
      if (part == 0) throw std::invalid_argument("a piece lies outside the block");
      copies.push_back({piece->address + done, data() + piece->offset + done, part});
    }
  }
  return copies;
}

// Returns whether the device has any of the pieces.
bool Capture::queue(const Piece* first, const Piece* last, int device) {
  std::vector<Copy> copies = copies_for(first, last, device);
  if (copies.empty()) return false;
  copier_.queue(std::move(copies), Direction::kToHost, device, own_.at(device).handle(),
                lease_.kind());
  return true;
}

void Capture::upload(const std::vector<Piece>& pieces, const cuda::CallerStreams& streams,
                     const Options& options) {
  std::map<int, cuda::PrivateStream> uploading;
  for (auto [device, caller] : streams) uploading.try_emplace(device, device, caller);
  Copier copier(options);
  try {
    std::vector<cuda::Event> ends;
    for (auto& [device, stream] : uploading) {
      copier.queue(copies_for(pieces.data(), pieces.data() + pieces.size(), device),
                   Direction::kToDevice, device, stream.handle(), lease_.kind());
      ends.emplace_back(device, /*sleeps=*/true).record(stream.handle());
    }
    for (const cuda::Event& end : ends) end.wait();
  } catch (...) {
    for (auto& [device, stream] : uploading) {
      if (stream.drain()) continue;
      lease_.condemn();
      copier.condemn();
    }
    throw;
  }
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
