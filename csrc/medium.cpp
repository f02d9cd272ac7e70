#include "medium.h"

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
