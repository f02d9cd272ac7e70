#include "uploader.h"

#include <cstring>

namespace fastmove {
namespace {

constexpr size_t kSlots = 4;
constexpr size_t kAlignment = 64;

}  // namespace

Uploader::~Uploader() { abandon(); }

void Uploader::push(int device, cuda::StreamHandle stream, char* to, const char* from,
                    size_t size) {
  if (size > options_.chunk_bytes) throw std::invalid_argument("an upload exceeds one chunk");
  if (!ring_) ring_.emplace(kSlots, device, options_);
  if (!all_streams_.count({device, stream})) {
    cuda::refuse_capture(device, stream);
    all_streams_.insert({device, stream});
  }
  if (used_bytes_ + size > options_.chunk_bytes) {
    close_slot();
    slot_ = (slot_ + 1) % ring_->size();
    (*ring_)[slot_].wait();
    used_bytes_ = 0;
  }
  char* staged = (*ring_)[slot_].data() + used_bytes_;
  std::memcpy(staged, from, size);
  used_bytes_ += (size + kAlignment - 1) / kAlignment * kAlignment;
  slot_streams_.insert({device, stream});
  cuda::ContextGuard guard(device);
  FASTMOVE_CUDA(cuMemcpyHtoDAsync, reinterpret_cast<cuda::Pointer>(to), staged, size, stream);
}

void Uploader::finish() {
  if (!ring_) return;
  close_slot();
  // Newest first: the older slots are then done as well, and cost no wait.
  for (size_t age = 0; age < ring_->size(); age++) {
    (*ring_)[(slot_ + ring_->size() - age) % ring_->size()].wait();
  }
  all_streams_.clear();
  abandon();
}

void Uploader::close_slot() {
  for (auto [device, stream] : slot_streams_) (*ring_)[slot_].mark(device, stream);
  slot_streams_.clear();
}

void Uploader::abandon() noexcept {
  for (auto [device, stream] : all_streams_) {
    if (!cuda::drain(device, stream)) ring_->condemn();
  }
  all_streams_.clear();
  slot_streams_.clear();
  ring_.reset();
  slot_ = used_bytes_ = 0;
}

}  // namespace fastmove
