/* Preloaded into a process to make its disk misbehave, as the variables BAD_DISK_* say. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static atomic_long written, changes;

/* BAD_DISK_KILL: the process is killed just before it makes this many changes to files with pwrite, rename or unlink. */
static void count_change(void) {
  const char *last = getenv("BAD_DISK_KILL");
  if (last && ++changes == atol(last)) raise(SIGKILL);
}

/* BAD_DISK_DELAY: microseconds for each MiB of the large writes. BAD_DISK_ROOM: bytes of those until the disk is full. */
static int accepts(int fd, size_t count) {
  struct stat found;
  if (count >= 4096 && fstat(fd, &found) == 0 && S_ISREG(found.st_mode)) {
    const char *delay = getenv("BAD_DISK_DELAY"), *room = getenv("BAD_DISK_ROOM");
    if (delay) usleep(atol(delay) * count >> 20);
    if (room && (written += count) > atol(room)) return errno = ENOSPC, 0;
  }
  return 1;
}

ssize_t write(int fd, const void *bytes, size_t count) {
  return accepts(fd, count) ? syscall(SYS_write, fd, bytes, count) : -1;
}

ssize_t pwrite64(int fd, const void *bytes, size_t count, off64_t offset) {
  count_change();
  return accepts(fd, count) ? syscall(SYS_pwrite64, fd, bytes, count, offset) : -1;
}

int rename(const char *from, const char *to) {
  count_change();
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int unlink(const char *path) {
  count_change();
  return unlinkat(AT_FDCWD, path, 0);
}

/* BAD_DISK_FLUSH: a file of more bytes than this cannot be flushed, which is how NFS reports a full quota. */
int fdatasync(int fd) {
  struct stat found;
  const char *most = getenv("BAD_DISK_FLUSH");
  if (most && fstat(fd, &found) == 0 && found.st_size > atol(most)) return errno = EDQUOT, -1;
  return syscall(SYS_fdatasync, fd);
}

/* BAD_DISK_LOCKS: every lock is granted, as on a mount with `nolock`. */
int flock(int fd, int operation) { return getenv("BAD_DISK_LOCKS") ? 0 : syscall(SYS_flock, fd, operation); }
