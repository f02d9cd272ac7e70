#include "capture.h"

#include "cuda/copies.h"

namespace fastmove {

Capture::Capture(const std::vector<Piece>& pieces, size_t size, const cuda::CallerStreams& streams,
                 const Options& options) {
  std::map<int, cuda::PrivateStream> own;
  for (auto [device, caller] : streams) own.try_emplace(device, device, caller);
  if (own.empty() || !(lease_ = lease_pinned(size, own.begin()->first, options))) return;

  std::map<int, cuda::Copies> by_device;
  for (const Piece& piece : pieces) {
    if (piece.size) by_device[piece.device].add(piece.address, data() + piece.offset, piece.size);
  }
  try {
    for (auto& [device, copies] : by_device) {
      cuda::StreamHandle stream = own.at(device).handle();
      copies.queue(cuda::Direction::kToHost, device, stream, options.batch_call);
      cuda::Event& copied = copied_.emplace_back(device);
      copied.record(stream);
      copied.hold_back(streams.at(device));
    }
  } catch (...) {
    for (auto& [device, stream] : own) {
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
