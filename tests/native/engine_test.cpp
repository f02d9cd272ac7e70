// Tests of the C++ core on simulated devices. Start them with ./run.
#include <cuda.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <random>
#include <system_error>
#include <thread>

#include "capture.h"
#include "job.h"
#include "pages.h"
#include "scan_properties.h"
#include "uploader.h"

extern "C" int64_t cudasim_counter(const char* name);
extern "C" void cudasim_fail(const char* prefix, int error, int skip, int times);

#define CHECK(...) ((__VA_ARGS__) ? void() : fail(__LINE__, #__VA_ARGS__))

namespace {

using namespace fastmove;
using namespace std::string_literals;
using Random = std::mt19937;

constexpr size_t kMiB = size_t{1} << 20;
const cuda::CallerStreams kDefaultStreams{{0, nullptr}, {1, nullptr}};
const std::vector<int> kEverywhere{kHost, 0, 1};

bool use_kernel = false;  // from the command line

Options tuned(size_t chunk_bytes = 4 * kMiB, size_t threads = 1) {
  return {chunk_bytes, threads, use_kernel};
}

[[noreturn]] void fail(int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, line, condition);
  std::abort();
}

template <class Error, class Call>
bool throws(Call call) {
  try {
    call();
  } catch (const Error&) {
    return true;
  }
  return false;
}

// Stands in for the CRC. A piece's sum also depends on its bytes and on how its parts combine.
constexpr uint32_t kBase = 16777619;

__attribute__((no_sanitize("thread", "address", "undefined"), optimize("O2"))) uint32_t
sum(uint32_t total, const void* data, size_t size) {
  for (size_t i = 0; i < size; i++) total = total * kBase + static_cast<const uint8_t*>(data)[i];
  return total;
}

uint32_t combine(uint32_t first, uint32_t second, int64_t second_size) {
  for (uint32_t power = kBase; second_size; second_size >>= 1, power *= power) {
    if (second_size & 1) first *= power;
  }
  return first + second;
}

std::string noise(Random& random, size_t size) {
  std::string bytes(std::min<size_t>(size, 251), 0);
  for (char& byte : bytes) byte = static_cast<char>(random());
  while (bytes.size() < size) bytes += bytes.substr(0, size - bytes.size());
  return bytes;
}

// Host or device memory of exactly one piece's size.
class Storage {
 public:
  Storage(int device, size_t size) : device_(device), size_(size) {
    if (device_ == kHost || !size_) {
      address_ = new char[size_];
      return;
    }
    cuda::ContextGuard guard(device_);
    CHECK(!cuMemAlloc(&pointer_, size_));
    address_ = reinterpret_cast<char*>(pointer_);
  }
  ~Storage() {
    if (!pointer_) {
      delete[] address_;
      return;
    }
    cuda::ContextGuard guard(device_);
    CHECK(!cuMemFree(pointer_));
  }
  Storage(const Storage&) = delete;

  Piece piece(uint64_t offset) const { return {address_, size_, device_, offset}; }

  void set(const std::string& bytes) {
    if (!pointer_) return void(bytes.copy(address_, size_));
    cuda::ContextGuard guard(device_);
    CHECK(!cuMemcpyHtoDAsync(pointer_, bytes.data(), size_, nullptr));
    CHECK(!cuStreamSynchronize(nullptr));
  }

  // Leaves a device copy pending on the default stream.
  void queue_copy_of(const Storage& other) {
    cuda::ContextGuard guard(device_);
    CHECK(!cuMemcpyDtoDAsync(pointer_, other.pointer_, size_, nullptr));
  }

  std::string get() const {
    if (!pointer_) return {address_, size_};
    std::string bytes(size_, 0);
    cuda::ContextGuard guard(device_);
    CHECK(!cuMemcpyDtoHAsync(bytes.data(), pointer_, size_, nullptr));
    CHECK(!cuStreamSynchronize(nullptr));
    return bytes;
  }

 private:
  int device_;
  size_t size_;
  char* address_ = nullptr;
  CUdeviceptr pointer_ = 0;
};

// Like a Python stream: for one thread, and forwards only.
class Stream final : public Medium {
 public:
  bool is_sequential() const override { return true; }
  void write(uint64_t offset, const char* data, size_t size) override {
    CHECK(std::this_thread::get_id() == owner_ && offset == bytes.size());
    bytes.append(data, size);
  }
  void read(uint64_t offset, char* data, size_t size) override {
    CHECK(std::this_thread::get_id() == owner_ && offset >= position_);
    if (offset + size > bytes.size()) throw EndOfData(bytes.size());
    position_ = offset + bytes.copy(data, size, offset);
  }

  std::string bytes;

 private:
  std::thread::id owner_ = std::this_thread::get_id();
  uint64_t position_ = 0;
};

enum class Via { kMemory, kFile, kDirectFile, kStream };
constexpr Via kMedia[] = {Via::kMemory, Via::kFile, Via::kDirectFile, Via::kStream};

// Random pieces, and the image that writing them must give.
struct Case {
  Case(Random& random, const std::vector<int>& devices, size_t count, size_t largest,
       Options options, int seal_distance = -1) {
    for (size_t i = 0; i < count; i++) {
      add_gap(noise(random, random() % 3 ? random() % 100 : 0));
      size_t size = random() % 8 ? 1 + random() % largest : 0;
      const std::string& bytes = contents.emplace_back(noise(random, size));
      storages.emplace_back(devices[random() % devices.size()], size).set(bytes);
      job.pieces.push_back(storages.back().piece(image.size()));
      image += bytes;
      sums.push_back(sum(0, bytes.data(), size));
      if (seal_distance < 0 || size == 0) continue;
      add_gap(noise(random, seal_distance + kSealBytes));
      std::memcpy(&image[image.size() - kSealBytes], &sums.back(), kSealBytes);
    }
    add_gap(noise(random, 7));
    job.gaps = {true, 0, image.size(), 0, gaps.data(), seal_distance};
    job.streams = kDefaultStreams;
    job.crc = {sum, combine};
    job.options = options;
    job.options.use_kernel = use_kernel;
  }

  void add_gap(const std::string& bytes) { gaps += bytes, image += bytes; }

  // Moves between the pieces and `bytes`, by way of a medium.
  void move(decltype(write_pieces) transfer, Job moved, Via via, std::string& bytes) const {
    bool writing = transfer == write_pieces;
    if (via == Via::kMemory) {
      auto base = reinterpret_cast<uint64_t>(bytes.data());
      for (Piece& piece : moved.pieces) piece.offset += base;
      moved.gaps.begin += base, moved.gaps.end += base;
      Memory memory;
      CHECK(transfer(moved, memory) == sums);
    } else if (via == Via::kStream) {
      Stream stream;
      if (!writing) stream.bytes = bytes;
      CHECK(transfer(moved, stream) == sums);
      bytes = stream.bytes;
    } else {
      std::unique_ptr<FILE, int (*)(FILE*)> temporary(std::tmpfile(), std::fclose);
      int descriptor = fileno(temporary.get());
      if (!writing) File(descriptor).write(0, bytes.data(), bytes.size());
      {
        File file(descriptor);
        if (via == Via::kDirectFile) file.try_direct();
        CHECK(transfer(moved, file) == sums);
      }
      File(descriptor).read(0, bytes.data(), bytes.size());
    }
  }

  void write(Via via) {
    for (size_t i = 0; i < storages.size(); i++) storages[i].set(contents[i]);
    std::string written(image.size(), '?');
    move(write_pieces, job, via, written);
    CHECK(written == image);
  }

  void read(Via via, bool dense = true) {
    for (size_t i = 0; i < storages.size(); i++)
      storages[i].set(std::string(contents[i].size(), 0));
    Job reading = job;
    reading.gaps = {dense, 0, image.size(), dense ? 0u : 50u};
    move(read_pieces, reading, via, image);
    for (size_t i = 0; i < storages.size(); i++) CHECK(storages[i].get() == contents[i]);
  }

  void round_trips() {
    for (Via via : kMedia) write(via), read(via), read(via, false);
  }

  std::deque<Storage> storages;
  std::vector<std::string> contents;
  std::vector<Check> sums;
  std::string image, gaps;
  Job job;
};

void check_nothing_is_held() {
  empty_pool();
  CHECK(pool_usage().pinned_bytes == 0 && pool_usage().pageable_bytes == 0);
  CHECK(cudasim_counter("pinned_bytes") == 0 && cudasim_counter("live_events") == 0);
}

void test_plans(Random& random) {
  for (int round = 0; round < 200; round++) {
    size_t chunk_bytes = 1 + random() % 60, first_bytes = random() % 9;
    Case sample(random, {kHost}, random() % 8, 100, {}, round % 4 - 1);
    Plan plan = make_plan(sample.job.pieces, sample.job.gaps, chunk_bytes, first_bytes);
    CHECK(!first_bytes || plan.chunks[0].size <= first_bytes);
    size_t next = 0, offset = 0;
    for (const Chunk& chunk : plan.chunks) {
      CHECK(chunk.first == next && chunk.size > 0 && chunk.size <= chunk_bytes);
      size_t start = offset;
      for (; next < chunk.last; offset += plan.segments[next++].size) {
        const Segment& segment = plan.segments[next];
        CHECK(segment.offset == offset && segment.staged == offset - start);
      }
      CHECK(chunk.size == offset - start);
    }
    CHECK(next == plan.segments.size() && offset == sample.image.size());
  }
  char byte;
  auto refused = [](std::vector<Piece> pieces, size_t chunk_bytes) {
    return throws<std::invalid_argument>([&] { make_plan(pieces, {true, 0, 9}, chunk_bytes); });
  };
  CHECK(refused({{&byte, 2, kHost, 0}, {&byte, 1, kHost, 1}}, 64));
  CHECK(refused({{&byte, 1, kHost, 9}}, 64));
  CHECK(refused({{nullptr, 1, kHost, 0}}, 64));
  CHECK(refused({}, 0));
}

void test_tiny_chunks(Random& random) {
  for (int round = 0; round < 24; round++) {
    Options options{1 + random() % 300, 4};
    auto devices = round % 4 ? kEverywhere : std::vector{kHost};
    Case(random, devices, round % 12, 200, options, round % 3 * 4 - 1).round_trips();
  }
}

// As in a load of 10,000 small tensors: all lanes queue on one stream, and reuse their slots.
void test_many_small_pieces_on_sixteen_lanes(Random& random) {
  Case sample(random, {0}, 3800, 4096, {64 << 10, 16});
  CopyCounts before = copy_counts();
  for (Via via : {Via::kMemory, Via::kFile}) sample.write(via), sample.read(via);
  CHECK((copy_counts().batches > before.batches) == use_kernel);
  CHECK(copy_counts().refused == before.refused);
}

// Each pair of alignments with each short size and some long ones, to the device and back.
void test_kernel_copies_its_rows_and_nothing_else(Random& random) {
  std::vector<size_t> sizes{4095, 4096, 4097, 9001};
  for (size_t size = 1; size < 50; size++) sizes.push_back(size);
  cuda::ContextGuard guard(0);
  for (size_t size : use_kernel ? sizes : std::vector<size_t>()) {
    size_t stride = (size + 31) / 16 * 16, total = 256 * stride;
    std::string source = noise(random, total), expected(total, '?');
    Storage device(0, total);
    device.set(expected);
    Lease up = lease_pinned(total, 0, {}), down = lease_pinned(total, 0, {});
    source.copy(up.data(), total), expected.copy(down.data(), total);
    std::string expected_back = expected;
    std::vector<Copy> uploads, downloads;
    for (size_t i = 0; i < 256; i++) {
      size_t here = i * stride + i % 16, there = i * stride + i / 16;
      uploads.push_back({device.piece(0).address + there, up.data() + here, size});
      downloads.push_back({device.piece(0).address + there, down.data() + here, size});
      expected.replace(there, size, source, here, size);
      expected_back.replace(here, size, source, here, size);
    }
    Copier copier(tuned());
    size_t singles = copy_counts().singles;
    copier.queue(uploads, Direction::kToDevice, 0, nullptr, up.kind());
    copier.queue(downloads, Direction::kToHost, 0, nullptr, down.kind());
    CHECK(device.get() == expected && std::string(down.data(), total) == expected_back);
    CHECK(copy_counts().singles == singles);
  }
}

// Conversions change the size of what is staged, and dropped pieces stage nothing.
void test_reads_that_convert_or_drop(Random& random) {
  for (Via via : kMedia) {
    for (size_t chunk_bytes : {size_t{7}, size_t{301}, kMiB}) {
      Case sample(random, {kHost}, 16, chunk_bytes == kMiB ? 600'000 : 300, {chunk_bytes, 4});
      std::deque<Storage> targets;
      std::vector<std::string> expected;
      Job job = sample.job;
      job.gaps = {false, 0, 0, 50};
      for (size_t i = 0; i < job.pieces.size(); i++) {
        Conversion conversion{Precision(random() % 3), Precision(random() % 3)};
        size_t size = job.pieces[i].size / 4 * 4, converted = conversion.converted(size);
        std::string& bytes = expected.emplace_back(sample.contents[i], 0, size);
        sample.sums[i] = sum(0, bytes.data(), size);
        bytes.resize(converted);
        bool drops = i % 5 == 0;
        if (conversion && conversion.apply(bytes.data(), sample.contents[i].data(), size) &&
            !drops) {
          sample.sums[i] |= kOverflowed;
        }
        Piece piece =
            targets.emplace_back(kEverywhere[i % 3], converted).piece(job.pieces[i].offset);
        piece.size = size, piece.conversion = conversion;
        job.pieces[i] = drops ? Piece{nullptr, size, kNowhere, piece.offset} : piece;
      }
      sample.move(read_pieces, job, via, sample.image);
      for (size_t i = 0; i < targets.size(); i++)
        CHECK(i % 5 == 0 || targets[i].get() == expected[i]);
    }
  }
}

// A transfer gets a thread per MiB.
void test_many_threads(Random& random) {
  Case(random, {kHost}, 60, 300'000, {70'001, 8}, 4).round_trips();
  Case(random, kEverywhere, 12, 2 * kMiB, {kMiB / 2, 8}, 0).round_trips();
}

void test_concurrent_transfers(Random& random) {
  std::vector<std::thread> threads;
  for (Via via : kMedia) {
    threads.emplace_back([via, own = Random(random())]() mutable {
      Case sample(own, kEverywhere, 20, 400'000, {64 << 10, 3}, 4);
      for (int round = 0; round < 2; round++) sample.write(via), sample.read(via), empty_pool();
    });
  }
  for (std::thread& thread : threads) thread.join();
}

void test_cancellation_and_failing_media(Random& random) {
  struct Cancelled {};
  Case sample(random, kEverywhere, 20, 400'000, {8 << 10, 3});
  for (Via via : kMedia) {
    // With several lanes, the others may take every chunk before the caller's polls.
    bool polled = false;
    sample.job.poll = [&](uint64_t) { polled = true, throw Cancelled(); };
    CHECK(throws<Cancelled>([&] { sample.write(via); }) == std::exchange(polled, false));
    CHECK(throws<Cancelled>([&] { sample.read(via); }) == std::exchange(polled, false));
    sample.job.poll = nullptr;
    sample.read(via);
  }
  std::string half = sample.image.substr(0, sample.image.size() / 2);
  for (Via via : {Via::kFile, Via::kStream}) {
    CHECK(throws<EndOfData>([&] { sample.move(read_pieces, sample.job, via, half); }));
  }
  File closed(-1);
  CHECK(throws<std::system_error>([&] { write_pieces(sample.job, closed); }));
}

// Fails the first, second, ... call of each kind in turn. All must end in the right result or in
// an error.
template <class Call>
void with_each_driver_error(Call call) {
  for (const char* prefix :
       {"cuMemcpy", "cuLaunchKernel", "cuEventCreate", "cuEventRecord", "cuEventSynchronize",
        "cuStreamWaitEvent", "cuStreamIsCapturing", "cuCtxPush"}) {
    for (int skip : {0, 1, 2, 5}) {
      cudasim_fail(prefix, CUDA_ERROR_UNKNOWN, skip, 1);
      throws<cuda::Error>(call);
      cudasim_fail("", 0, 0, 0);
    }
  }
}

void test_driver_errors(Random& random) {
  Case sample(random, kEverywhere, 16, 400'000, {128 << 10, 3});
  with_each_driver_error([&] {
    std::string written(sample.image.size(), '?');
    sample.move(write_pieces, sample.job, Via::kMemory, written);
    CHECK(written == sample.image);
  });
  with_each_driver_error([&] { sample.move(read_pieces, sample.job, Via::kMemory, sample.image); });
  sample.round_trips();
}

void test_pinning_fallbacks(Random& random) {
  Case sample(random, {0, 1}, 10, 5000, {4096, 2});
  for (auto [prefix, skip] :
       {std::pair("cuMemHostRegister", 0), {"cuMemHost", 1}, {"cuMemHost", 0}}) {
    empty_pool();
    cudasim_fail(prefix, CUDA_ERROR_OUT_OF_MEMORY, skip, -1);
    sample.round_trips();
    cudasim_fail("", 0, 0, 0);
  }
}

void test_pool(Random&) {
  char* first = lease_pinned(kMiB, 0, {}).data();
  Lease again = lease_pinned(kMiB - 1, 1, {});
  CHECK(again.data() == first && !lease_pageable(kMiB, {}).pinned());
  empty_pool();
  CHECK(pool_usage().pinned_bytes == kMiB);
  again.condemn();
  again = {};
  CHECK(lease_pinned(kMiB, 0, {}).data() != first);
  for (size_t size = 40; size < 80; size += 4) lease_pageable(size * kMiB, {});
  CHECK(pool_usage().pageable_bytes <= 256 * kMiB);
}

void test_uploader(Random& random) {
  Case sample(random, {0, 1}, 100, 1000, {1000});
  auto upload = [&] {
    Uploader uploader(sample.job.options);
    for (const Piece& piece : sample.job.pieces) {
      if (!piece.size) continue;
      uploader.push(piece.device, nullptr, piece.address, &sample.image[piece.offset], piece.size);
    }
    uploader.finish();
  };
  with_each_driver_error(upload);
  for (Storage& storage : sample.storages) storage.set(std::string(1000, 0));
  upload();
  for (size_t i = 0; i < 100; i++) CHECK(sample.storages[i].get() == sample.contents[i]);
}

void test_capture_lies_between_the_callers_work(Random& random) {
  constexpr size_t kSize = 5000;
  Storage tensor(1, kSize), earlier(1, kSize), later(1, kSize);
  std::string expected = noise(random, kSize);
  earlier.set(expected), later.set(noise(random, kSize));
  tensor.queue_copy_of(earlier);
  Capture capture({tensor.piece(64)}, 64 + kSize, {{1, nullptr}}, {});
  tensor.queue_copy_of(later);
  CHECK(tensor.get() == later.get());
  std::thread other([&] { capture.wait(); });
  capture.wait();
  CHECK(std::string(capture.data() + 64, kSize) == expected);
  other.join();
}

void test_capture_in_slabs_that_grow(Random& random) {
  Options options = tuned();
  options.slab_bytes = 64 << 10;
  char* block = nullptr;
  for (size_t size = 1'000'001; size < 1'500'000; size += 99'000) {
    Storage tensor(0, size);
    std::string expected = noise(random, size);
    tensor.set(expected);
    Capture capture({tensor.piece(7)}, 7 + size, {{0, nullptr}}, options, size % 2);
    capture.wait();
    CHECK(std::string(capture.data() + 7, size) == expected);
    if (!use_kernel) {  // whose tables and trial are in the pool too
      CHECK(pool_usage().pinned_bytes < size + size / 10 && (!block || block == capture.data()));
    }
    block = capture.data();
    Storage restored(1, size);
    capture.upload({restored.piece(7)}, {{1, nullptr}}, options);
    CHECK(restored.get() == expected);
  }
  for (int skip : {0, 3}) {  // a slab is refused, in growing and in a new block
    cudasim_fail("cuMemHostRegister", CUDA_ERROR_OUT_OF_MEMORY, skip, -1);
    CHECK(lease_growing(1'900'000, 0, options).kind() == Block::Kind::kDriverAllocated);
    cudasim_fail("", 0, 0, 0);
    empty_pool();
  }
}

void test_prefaulter(Random&) {
  std::string memory(4 * kMiB, 'x');
  for (size_t size : {size_t{0}, kMiB + 1, memory.size()}) {
    Prefaulter prefaulter(memory.data(), size);
    memory[size / 2] = 'x';
  }
  CHECK(memory == std::string(4 * kMiB, 'x'));
}

void test_capture_errors(Random& random) {
  Case sample(random, {0, 1}, 10, 1000, {});
  auto start = [&] {
    return Capture(sample.job.pieces, sample.image.size(), kDefaultStreams, tuned());
  };
  with_each_driver_error([&] {
    Capture capture = start();
    capture.wait();
    for (const Piece& piece : sample.job.pieces) {
      CHECK(!std::memcmp(capture.data() + piece.offset, &sample.image[piece.offset], piece.size));
    }
  });
  empty_pool();
  cudasim_fail("cuMemHost", CUDA_ERROR_OUT_OF_MEMORY, 0, -1);
  CHECK(!start().data());
  cudasim_fail("", 0, 0, 0);
}

void test_scan_of_mutated_pickles(Random& random) {
  const std::string original =
      "\x80\x02}q\0X\1\0\0\0wq\1ctorch._utils\n_rebuild_tensor_v2\nq\2((X\7\0\0\0storageq\3"
      "ctorch\nFloatStorage\nq\4X\1\0\0\0000q\5X\3\0\0\0cpuq\6K\6tq\7QK\0K\2K\3\x86q\10K\3K\1\x86"
      "\x89"
      "ccollections\nOrderedDict\n)RtRs."s;
  Scan scan = scan_pickle(original);
  CHECK(scan.simple && scan.end == original.size() && scan.tensor_views.size() == 1);
  for (int round = 0; round < 10'000; round++) {
    std::string mutated = original;
    for (auto edits = 1 + random() % 3; edits--;) {
      size_t at = random() % mutated.size(), from = random() % original.size();
      mutated.replace(at, random() % 3,
                      random() % 2 ? noise(random, 1) : original.substr(from, random() % 20));
    }
    std::vector<char> exact(mutated.begin(), mutated.end());  // so that an overrun is seen
    std::string_view pickle(exact.data(), exact.size());
    CHECK(is_sound(scan_pickle(pickle), pickle));
  }
}

}  // namespace

int main(int count, char** arguments) {
  CHECK(count == 2);
  use_kernel = arguments[1] == "batch"s;
  for (auto test :
       {test_plans, test_tiny_chunks, test_many_small_pieces_on_sixteen_lanes,
        test_kernel_copies_its_rows_and_nothing_else, test_reads_that_convert_or_drop,
        test_many_threads, test_concurrent_transfers, test_cancellation_and_failing_media,
        test_driver_errors, test_pinning_fallbacks, test_pool, test_uploader,
        test_capture_lies_between_the_callers_work, test_capture_in_slabs_that_grow,
        test_prefaulter, test_capture_errors, test_scan_of_mutated_pickles}) {
    Random random(1);
    test(random);
    check_nothing_is_held();
  }
}
