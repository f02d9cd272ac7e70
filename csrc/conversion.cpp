#include "conversion.h"

#include <cstring>

// The loops have no branches, so that the compiler can use the widest vectors that there are. The
// sanitizers cannot run the code that chooses among them, which starts before they do.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define FASTMOVE_VECTORIZED __attribute__((flatten, target_clones("avx2", "default")))
#else
#define FASTMOVE_VECTORIZED
#endif

namespace fastmove {
namespace {

constexpr uint32_t kSign = 0x80000000, kInfinity = 0x7f800000;

template <class To, class From>
To reinterpreted(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}
float as_float(uint32_t bits) { return reinterpreted<float>(bits); }
uint32_t as_bits(float value) { return reinterpreted<uint32_t>(value); }

// Both values are computed first. A compiler would not do float arithmetic that a branch skips.
uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
  uint32_t mask = -static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

// Each format goes to and from the bits of a float32, and rounds to the nearest, ties to even.
// `kTooLarge` is the least magnitude that rounds to infinity.
struct Single {
  using Bits = uint32_t;
  static constexpr uint32_t kTooLarge = kInfinity;
  static uint32_t widen(uint32_t bits) { return bits; }
  static uint32_t narrow(uint32_t bits) { return bits; }
};

// The upper half of a float32.
struct Brain {
  using Bits = uint16_t;
  static constexpr uint32_t kTooLarge = 0x7f7f8000;
  static uint32_t widen(uint32_t bits) { return bits << 16; }
  static uint32_t narrow(uint32_t bits) {
    return choose((bits & ~kSign) > kInfinity, 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
};

// Its mantissa is 13 bits shorter, and its exponent's bias is 112 less. Its subnormals are the
// multiples of 2^-24, which is also the step of the float32s from 0.5 on. So adding 0.5 rounds to
// one, and no float32 is subnormal on the way, which the processor may be set to flush.
struct Half {
  using Bits = uint16_t;
  static constexpr uint32_t kTooLarge = 0x477ff000;
  static constexpr uint32_t kRebias = 112 << 23, kOneHalf = 0x3f000000, kLeastNormal = 113 << 23;
  static uint32_t widen(uint32_t bits) {
    uint32_t magnitude = bits & 0x7fff;
    uint32_t normal = (magnitude << 13) + choose(magnitude >= 0x7c00, 2 * kRebias, kRebias);
    uint32_t subnormal = as_bits(as_float(kOneHalf + magnitude) - 0.5f);
    return (bits & 0x8000) << 16 | choose(magnitude < 0x400, subnormal, normal);
  }
  static uint32_t narrow(uint32_t bits) {
    uint32_t magnitude = bits & ~kSign;
    uint32_t normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    uint32_t subnormal = as_bits(as_float(magnitude) + 0.5f) - kOneHalf;
    uint32_t finite = choose(magnitude < kLeastNormal, subnormal, normal);
    uint32_t other = choose(magnitude > kInfinity, 0x7e00, 0x7c00);
    return (bits & kSign) >> 16 | choose(magnitude < kTooLarge, finite, other);
  }
};

template <class From, class To>
bool convert(char* __restrict target, const char* __restrict source, size_t size) {
  uint32_t overflows = 0;
  for (size_t i = 0; i < size / sizeof(typename From::Bits); i++) {
    typename From::Bits read;
    std::memcpy(&read, source + i * sizeof read, sizeof read);
    uint32_t wide = From::widen(read);
    overflows |= (wide & ~kSign) - To::kTooLarge < kInfinity - To::kTooLarge;
    auto written = static_cast<typename To::Bits>(To::narrow(wide));
    std::memcpy(target + i * sizeof written, &written, sizeof written);
  }
  return overflows;
}

template <class From>
bool convert_from(Precision to, char* target, const char* source, size_t size) {
  if (to == Precision::kSingle) return convert<From, Single>(target, source, size);
  if (to == Precision::kHalf) return convert<From, Half>(target, source, size);
  return convert<From, Brain>(target, source, size);
}

FASTMOVE_VECTORIZED bool convert_any(Precision from, Precision to, char* target, const char* source,
                                     size_t size) {
  if (from == Precision::kSingle) return convert_from<Single>(to, target, source, size);
  if (from == Precision::kHalf) return convert_from<Half>(to, target, source, size);
  return convert_from<Brain>(to, target, source, size);
}

}  // namespace

bool Conversion::apply(char* target, const char* source, size_t size) const {
  return convert_any(from, to, target, source, size);
}

}  // namespace fastmove
