#include "capture.h"

#include "cuda/copies.h"

namespace fastmove {

Capture::Capture(const std::vector<Piece>& pieces, size_t size, const cuda::CallerStreams& streams,
                 const Options& options) {
  for (auto [device, caller] : streams) own_.try_emplace(device, device, caller);
  if (own_.empty() || !(lease_ = lease_pinned(size, own_.begin()->first, options))) return;

  std::map<int, cuda::Copies> by_device;
  for (const Piece& piece : pieces) {
    if (piece.size) by_device[piece.device].add(piece.address, data() + piece.offset, piece.size);
  }
  try {
    for (auto& [device, copies] : by_device) {
      cuda::StreamHandle stream = own_.at(device).handle();
      copies.queue(cuda::Direction::kToHost, device, stream, options.batch_call);
      cuda::Event& copied = copied_.emplace_back(device, /*sleeps=*/true);
      copied.record(stream);
      copied.hold_back(streams.at(device));
    }
  } catch (...) {
    for (auto& [device, stream] : own_) {
      if (!stream.drain()) lease_.condemn();
    }
    throw;
  }
}

Capture::~Capture() {
  try {
    wait();
  } catch (const cuda::Error&) {
    lease_.condemn();
  }
}

void Capture::wait() const {
  for (const cuda::Event& copied : copied_) copied.wait();
}

}  // namespace fastmove
