// Packing pieces into chunks. Pure arithmetic: nothing here touches the bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "conversion.h"

namespace fastmove {

constexpr int kHost = -1;
constexpr int kNowhere = -2;  // for bytes that are read only for their checksum

// The bytes of one storage, and where they lie in the medium.
struct Piece {
  char* address;
  size_t size;  // in the medium
  int device;   // a CUDA ordinal, kHost or kNowhere
  uint64_t offset;
  Conversion conversion = {};  // only for a read
};

// What lies between the pieces in the medium.
struct Gaps {
  // Pieces are in order and every byte from `begin` to `end` is moved. Otherwise pieces lie
  // anywhere, and only gaps up to `read_through_bytes` are read, to save system calls.
  bool dense = false;
  uint64_t begin = 0;
  uint64_t end = 0;
  uint64_t read_through_bytes = 0;
  // When writing densely: the contents of all gaps, joined. Null stands for zeros.
  const char* contents = nullptr;
  // If not negative, each non-empty piece's CRC is written this far after its end.
  int seal_distance = -1;
};

enum class Role : uint8_t { kData, kGap, kSeal };
constexpr size_t kSealBytes = 4;

struct Segment {
  Role role;
  Conversion conversion;
  int device;
  size_t piece;   // of data or a seal
  char* address;  // null for zeros, and for what is read and dropped
  size_t size;    // in the medium
  uint64_t offset;
  size_t staged;  // in the chunk's buffer
};

struct Chunk {
  size_t first;  // segments [first, last)
  size_t last;
  size_t size;  // in the medium
};

struct Plan {
  std::vector<Segment> segments;
  std::vector<Chunk> chunks;
  // Piece i's data are the segments [first_segment[i], last_segment[i]).
  std::vector<size_t> first_segment;
  std::vector<size_t> last_segment;
};

// No chunk exceeds `chunk_bytes`, in the medium or in its buffer, and the first has at most
// `first_bytes`, unless that is zero. No element that is converted is split.
Plan make_plan(const std::vector<Piece>& pieces, const Gaps& gaps, size_t chunk_bytes,
               size_t first_bytes = 0);

}  // namespace fastmove
