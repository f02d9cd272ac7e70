// The engine's one kernel. The build embeds copy_rows.ptx, so that it needs no toolkit: after a
// change here, run `tests/native/ptx --write`. The simulator compiles this file for the host.
#include "row.h"

namespace fastmove::cuda {

struct alignas(16) Sixteen {
  unsigned long long low, high;
};

// The threads of a block take turns, so that neighbouring threads use neighbouring words. Both
// addresses must be equally far from a multiple of the word's size. What lies before the first
// whole word and after the last goes byte by byte, so nothing outside the row is read or written.
template <class Word>
__device__ void copy_in_words(const Row& row) {
  using Size = unsigned long long;
  Size head = -reinterpret_cast<Size>(row.to) % sizeof(Word);
  if (head > row.size) head = row.size;
  Size words = (row.size - head) / sizeof(Word);
  auto* to = reinterpret_cast<Word*>(row.to + head);
  auto* from = reinterpret_cast<const Word*>(row.from + head);
  for (Size i = threadIdx.x; i < words; i += blockDim.x) to[i] = from[i];

  Size spare = row.size - words * sizeof(Word);
  for (Size i = threadIdx.x; i < spare; i += blockDim.x) {
    Size at = i < head ? i : i + words * sizeof(Word);
    row.to[at] = row.from[at];
  }
}

// One block for each row.
extern "C" __global__ void copy_rows(const Row* rows) {
  Row row = rows[blockIdx.x];
  auto skew =
      reinterpret_cast<unsigned long long>(row.to) ^ reinterpret_cast<unsigned long long>(row.from);
  if (skew % 16 == 0) {
    copy_in_words<Sixteen>(row);
  } else if (skew % 4 == 0) {
    copy_in_words<unsigned>(row);
  } else {
    copy_in_words<char>(row);
  }
}

}  // namespace fastmove::cuda
