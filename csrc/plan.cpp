#include "plan.h"

#include <algorithm>
#include <stdexcept>

namespace fastmove {
namespace {

class Planner {
 public:
  Planner(const Gaps& gaps, size_t chunk_bytes, size_t first_bytes)
      : chunk_bytes_(chunk_bytes),
        first_bytes_(first_bytes ? std::min(first_bytes, chunk_bytes) : chunk_bytes),
        position_(gaps.begin),
        contents_(const_cast<char*>(gaps.contents)) {}

  Plan plan;

  uint64_t position() const { return position_; }
  void jump(uint64_t offset) { position_ = offset; }

  void add(Role role, size_t piece, int device, char* address, size_t size,
           Conversion conversion = {}) {
    size_t width = conversion.from_width(), widest = std::max(width, conversion.to_width());
    if (size % width || widest > chunk_bytes_) throw std::invalid_argument("an element is split");
    while (size > 0) {
      if (room_ < widest) {
        room_ = plan.chunks.empty() ? first_bytes_ : chunk_bytes_;
        staged_ = 0;
        plan.chunks.push_back({plan.segments.size(), plan.segments.size(), 0});
      }
      size_t part = std::min(size, room_ / widest * width), taken = part / width * widest;
      plan.segments.push_back({role, conversion, device, piece, address, part, position_, staged_});
      plan.chunks.back().last++;
      plan.chunks.back().size += part;
      room_ -= taken;
      staged_ += taken;
      position_ += part;
      size -= part;
      if (address) address += conversion.converted(part);
    }
  }

  void fill(Role role, size_t piece, uint64_t end) {
    if (end < position_) throw std::invalid_argument("pieces overlap or are out of order");
    size_t size = end - position_;
    add(role, piece, kHost, contents_, size);
    if (contents_) contents_ += size;
  }

 private:
  size_t chunk_bytes_, first_bytes_;
  size_t room_ = 0, staged_ = 0;  // free and used in the last chunk
  uint64_t position_;
  char* contents_;
};

}  // namespace

Plan make_plan(const std::vector<Piece>& pieces, const Gaps& gaps, size_t chunk_bytes,
               size_t first_bytes) {
  if (chunk_bytes == 0) throw std::invalid_argument("chunks are too small");
  Planner planner(gaps, chunk_bytes, first_bytes);
  Plan& plan = planner.plan;
  plan.segments.reserve(2 * pieces.size() + 1);
  plan.first_segment.resize(pieces.size());
  plan.last_segment.resize(pieces.size());
  for (size_t i = 0; i < pieces.size(); i++) {
    const Piece& piece = pieces[i];
    if (piece.size == 0) continue;
    if (!piece.address && piece.device != kNowhere)
      throw std::invalid_argument("a storage has a size but no memory");
    bool near = !plan.segments.empty() && piece.offset >= planner.position() &&
                piece.offset - planner.position() <= gaps.read_through_bytes;
    if (gaps.dense || near) {
      planner.fill(Role::kGap, i, piece.offset);
    } else {
      planner.jump(piece.offset);
    }
    plan.first_segment[i] = plan.segments.size();
    planner.add(Role::kData, i, piece.device, piece.address, piece.size, piece.conversion);
    plan.last_segment[i] = plan.segments.size();
    if (gaps.seal_distance >= 0) {
      planner.fill(Role::kGap, i, planner.position() + static_cast<size_t>(gaps.seal_distance));
      planner.fill(Role::kSeal, i, planner.position() + kSealBytes);
    }
  }
  if (gaps.dense) planner.fill(Role::kGap, 0, gaps.end);
  return std::move(plan);
}

}  // namespace fastmove
