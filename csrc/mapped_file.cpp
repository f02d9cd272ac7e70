#include "mapped_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "pages.h"

namespace fastmove {
namespace {

constexpr uint64_t kWorthwhileBytes = 16 << 20;
constexpr size_t kLeastThreads = 8;  // it gains nothing on two cores, and much on sixteen

// tmpfs needs Linux 5.14, from which on a fault can be taken as an error. ext4 needs huge pages,
// which its files have from 6.16 on: without them it is erratic, and mostly slower than one writer.
bool is_known_to_win(int descriptor, const Options& options) {
  struct statfs system;
  struct utsname names;
  std::pair<int, int> linux_version;
  if (options.threads < kLeastThreads || fstatfs(descriptor, &system) != 0 || uname(&names) != 0 ||
      std::sscanf(names.release, "%d.%d", &linux_version.first, &linux_version.second) != 2) {
    return false;
  }
  if (system.f_type == TMPFS_MAGIC) return linux_version >= std::pair(5, 14);
  return system.f_type == EXT4_SUPER_MAGIC && options.huge_pages &&
         linux_version >= std::pair(6, 16);
}

}  // namespace

std::unique_ptr<MappedFile> MappedFile::attempt(int descriptor, uint64_t begin, uint64_t end,
                                                const Options& options) {
  struct stat status;
  if (end - begin < kWorthwhileBytes || !is_known_to_win(descriptor, options) ||
      fstat(descriptor, &status) != 0 || static_cast<uint64_t>(status.st_size) != begin) {
    return nullptr;
  }
  void* data = mmap(nullptr, end, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) return nullptr;
  std::unique_ptr<MappedFile> file(new MappedFile(descriptor, static_cast<char*>(data), end));
  madvise(data, end, MADV_DONTFORK);  // a child would keep the file's space after its removal
  if (options.huge_pages) advise_huge_pages(file->data_, end);
  if (fallocate(descriptor, 0, status.st_size, static_cast<off_t>(end - begin)) == 0) return file;
  // Even a failed call may have taken blocks.
  if (ftruncate(descriptor, status.st_size) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  return nullptr;
}

MappedFile::~MappedFile() { munmap(data_, size_); }

// Takes the faults in a call, where a failure is an error and not a signal.
void MappedFile::open_range(uint64_t offset, size_t size) {
  while (!prefault(data_ + offset, size)) {
    if (errno == EINTR) continue;
    throw std::system_error(errno == EFAULT ? EIO : errno, std::generic_category());
  }
}

// The pages stay in the cache. Each lane unmaps its own, or one thread would have to at the end.
void MappedFile::close_range(uint64_t offset, size_t size) { unmap_pages(data_ + offset, size); }

void MappedFile::write(uint64_t offset, const char* data, size_t size) {
  file_.write(offset, data, size);
}

void MappedFile::read(uint64_t offset, char* data, size_t size) { file_.read(offset, data, size); }

}  // namespace fastmove
