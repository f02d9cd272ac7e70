// Preloaded, it makes files under a folder called "mount" behave as on an object store's mount:
// each write must start at the file's end. It takes O_DIRECT, and then refuses to read or write.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int refuses(int descriptor, off64_t written_at) {
  char link[64], path[4096] = "";
  struct stat status;
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  if (readlink(link, path, sizeof path - 1) < 0 || !strstr(path, "/mount/")) return 0;
  fstat(descriptor, &status);
  errno = EINVAL;
  return fcntl(descriptor, F_GETFL) & O_DIRECT || (written_at >= 0 && written_at != status.st_size);
}

ssize_t write(int descriptor, const void *data, size_t size) {
  return refuses(descriptor, lseek(descriptor, 0, SEEK_CUR)) ? -1 : NEXT(write)(descriptor, data, size);
}
ssize_t pwrite(int descriptor, const void *data, size_t size, off_t at) {
  return refuses(descriptor, at) ? -1 : NEXT(pwrite)(descriptor, data, size, at);
}
ssize_t pread(int descriptor, void *data, size_t size, off_t at) {
  return refuses(descriptor, -1) ? -1 : NEXT(pread)(descriptor, data, size, at);
}
