#include "medium.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

namespace fastmove {
namespace {

// Whether this byte of the file is in the page cache. In doubt, it is.
bool is_resident(int descriptor, uint64_t offset) {
  auto page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  auto start = static_cast<off_t>(offset - offset % page);
  void* mapping = mmap(nullptr, page, PROT_READ, MAP_SHARED, descriptor, start);
  if (mapping == MAP_FAILED) return true;
  unsigned char resident = 1;
  mincore(mapping, 1, &resident);
  munmap(mapping, page);
  return resident & 1;
}

}  // namespace

void Memory::write(uint64_t offset, const char* data, size_t size) {
  std::memcpy(reinterpret_cast<char*>(offset), data, size);
}

void Memory::read(uint64_t offset, char* data, size_t size) {
  std::memcpy(data, reinterpret_cast<const char*>(offset), size);
}

bool File::is_on_disk() const {
  // ext4, XFS, Btrfs, F2FS, and a container's overlay, which passes the flag on.
  constexpr uint32_t kKinds[] = {0xef53, 0x58465342, 0x9123683e, 0xf2f52010, 0x794c7630};
  struct statfs system;
  return fstatfs(descriptor_, &system) == 0 &&
         std::count(std::begin(kKinds), std::end(kKinds), static_cast<uint32_t>(system.f_type));
}

bool File::is_cached(const std::vector<Piece>& pieces) const {
  constexpr uint64_t kSamples = 32;
  uint64_t total = 0;
  for (const Piece& piece : pieces) total += piece.size;
  uint64_t step = total / kSamples + 1, next = step / 2, missing = 0;
  for (const Piece& piece : pieces) {
    for (; next < piece.size; next += step) {
      missing += !is_resident(descriptor_, piece.offset + next);
    }
    next -= piece.size;
  }
  return missing <= kSamples / 2;
}

bool File::set_direct(bool wanted) noexcept {
  if (flagged_ == wanted) return true;
  int flags = fcntl(descriptor_, F_GETFL);
  flags = wanted ? flags | O_DIRECT : flags & ~O_DIRECT;
  if (fcntl(descriptor_, F_SETFL, flags) != 0) return false;
  flagged_ = wanted;
  return true;
}

void File::stop_direct() noexcept {
  set_direct(false);
  direct_ = false;
}

// Only the first reader of a cold file bypasses the cache. It leaves one page there as a mark, by
// which the next, in any process, knows that the file is in demand and reads it into the cache. The
// mark lies in the middle of the largest piece, far from the headers that every reader touches, and
// the kernel forgets it as it would have forgotten the file.
void File::consider_other_readers(const std::vector<Piece>& pieces) {
  if (!direct_ || pieces.empty()) return;
  auto by_size = [](const Piece& a, const Piece& b) { return a.size < b.size; };
  const Piece& largest = *std::max_element(pieces.begin(), pieces.end(), by_size);
  uint64_t mark = largest.offset + largest.size / 2;
  if (is_resident(descriptor_, mark)) return stop_direct();
  posix_fadvise(descriptor_, static_cast<off_t>(mark), 1, POSIX_FADV_WILLNEED);
  is_on_trial_ = true;
}

// Direct reads save the processor's time, which is no gain while it waits for a slow disk. There,
// a second pass over the disk would cost the next reader more than any copy.
void File::stop_direct_if_slow(size_t more_bytes) {
  constexpr double kTrialSeconds = 0.25, kLeastBytesPerSecond = 500e6;
  if (!is_on_trial_ || !direct_) return;
  auto bytes = static_cast<double>(read_bytes_ += more_bytes);
  std::chrono::duration<double> passed = std::chrono::steady_clock::now() - began_;
  if (passed.count() > kTrialSeconds && bytes < kLeastBytesPerSecond * passed.count()) {
    stop_direct();
  }
}

// After a failed call. Some file systems take the flag and then refuse the alignment or the memory.
bool File::may_retry(bool was_direct) {
  if (errno == EINTR) return true;
  if (!was_direct || (errno != EINVAL && errno != EFAULT && errno != EOPNOTSUPP)) return false;
  stop_direct();
  return true;
}

// Writing into allocated blocks is faster. Should it fail, the writes say why.
void File::reserve(uint64_t offset, uint64_t size) {
  constexpr uint64_t kWorthwhileBytes = 4 << 20;
  if (size < kWorthwhileBytes) return;
  struct statfs system;
  // On tmpfs it would allocate the pages on this one thread.
  if (fstatfs(descriptor_, &system) != 0 || system.f_type == TMPFS_MAGIC) return;
  fallocate(descriptor_, FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset), static_cast<off_t>(size));
  reserved_ = true;  // even a failed call may have taken blocks
}

// Truncating a file to its own size frees the blocks past its end.
void File::unreserve() noexcept {
  struct stat status;
  if (reserved_ && fstat(descriptor_, &status) == 0) {
    reserved_ = ftruncate(descriptor_, status.st_size) != 0;
  }
}

void File::write(uint64_t offset, const char* data, size_t size) {
  for (size_t done = 0; done < size;) {
    bool direct = direct_;
    size_t part = size - done;
    if (direct) {  // what is not whole sectors goes through the cache
      bool whole = (offset + done) % kSectorBytes == 0 && part >= kSectorBytes;
      if (whole) part -= part % kSectorBytes;
      set_direct(whole);
    }
    ssize_t count = pwrite(descriptor_, data + done, part, static_cast<off_t>(offset + done));
    if (count < 0 && may_retry(direct)) continue;
    if (count <= 0) throw std::system_error(count ? errno : ENOSPC, std::generic_category());
    done += static_cast<size_t>(count);
  }
}

void File::read(uint64_t offset, char* data, size_t size) {
  read_at_least(offset, data, size, size);
}

const char* File::read_sectors(uint64_t offset, char* buffer, size_t size) {
  std::call_once(has_begun_, [this] { began_ = std::chrono::steady_clock::now(); });
  size_t skipped = offset % kSectorBytes, least = skipped + size;
  read_at_least(offset - skipped, buffer, least, least + -least % kSectorBytes);
  stop_direct_if_slow(size);
  return buffer + skipped;
}

void File::read_at_least(uint64_t offset, char* data, size_t least, size_t most) {
  for (size_t done = 0; done < least;) {
    bool direct = direct_;
    ssize_t count = pread(descriptor_, data + done, most - done, static_cast<off_t>(offset + done));
    if (count < 0 && may_retry(direct)) continue;
    if (count < 0) throw std::system_error(errno, std::generic_category());
    if (count == 0) throw EndOfData(offset + done);
    done += static_cast<size_t>(count);
  }
}

std::vector<std::vector<Piece>> Files::split(const std::vector<Piece>& pieces, size_t count) {
  std::vector<std::vector<Piece>> by_file(count);
  for (const Piece& piece : pieces) {
    by_file.at(piece.offset >> kFileBits).emplace_back(piece).offset %= uint64_t{1} << kFileBits;
  }
  return by_file;
}

template <class Call>
auto Files::in_file(uint64_t offset, Call call) {
  uint64_t start = offset >> kFileBits << kFileBits;
  try {
    return call(*files_.at(offset >> kFileBits), offset - start);
  } catch (const EndOfData& end) {
    throw EndOfData(start + end.offset);
  }
}

bool Files::is_direct() const {
  return std::any_of(files_.begin(), files_.end(), [](auto& file) { return file->is_direct(); });
}

void Files::consider_other_readers(const std::vector<Piece>& pieces) {
  auto by_file = split(pieces, files_.size());
  for (size_t i = 0; i < files_.size(); i++) files_[i]->consider_other_readers(by_file[i]);
}

void Files::write(uint64_t, const char*, size_t) {
  throw std::invalid_argument("several files can only be read");
}

void Files::read(uint64_t offset, char* data, size_t size) {
  in_file(offset, [&](File& file, uint64_t at) { file.read(at, data, size); });
}

const char* Files::read_sectors(uint64_t offset, char* buffer, size_t size) {
  return in_file(offset,
                 [&](File& file, uint64_t at) { return file.read_sectors(at, buffer, size); });
}

}  // namespace fastmove
