// A libFuzzer target for scan_pickle. From the top of the repository:
//
//   python -m tests.fuzz.parsers --pickles build/scan-corpus
//   clang++ -std=c++17 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all
//       -Icsrc csrc/scan.cpp tests/fuzz/scan_fuzzer.cpp -o build/scan-fuzzer
//   build/scan-fuzzer -max_total_time=600 -timeout=2 -malloc_limit_mb=64 build/scan-corpus
#include <cstdlib>

#include "scan_properties.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::string_view pickle(reinterpret_cast<const char*>(data), size);
  if (!is_sound(fastmove::scan_pickle(pickle), pickle)) std::abort();
  return 0;
}
