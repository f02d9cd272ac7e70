#include "medium.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

namespace fastmove {

void Memory::write(uint64_t offset, const char* data, size_t size) {
  std::memcpy(reinterpret_cast<char*>(offset), data, size);
}

void Memory::read(uint64_t offset, char* data, size_t size) {
  std::memcpy(data, reinterpret_cast<const char*>(offset), size);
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
    ssize_t count =
        pwrite(descriptor_, data + done, size - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) throw std::system_error(count ? errno : ENOSPC, std::generic_category());
    done += static_cast<size_t>(count);
  }
}

void File::read(uint64_t offset, char* data, size_t size) {
  for (size_t done = 0; done < size;) {
    ssize_t count = pread(descriptor_, data + done, size - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw std::system_error(errno, std::generic_category());
    if (count == 0) throw EndOfData(offset + done);
    done += static_cast<size_t>(count);
  }
}

}  // namespace fastmove
