/* Preloaded, it adds the seconds in the file SKEW_FILE to one process's wall clock. They may change at any time.
   libfaketime will not do: when told to leave the monotonic clock alone, 0.9.10 breaks Python's time.sleep. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static volatile int64_t *skew;
static int (*true_clock)(clockid_t, struct timespec *);

__attribute__((constructor)) static void start(void) {
    int file = open(getenv("SKEW_FILE"), O_RDONLY);
    skew = mmap(NULL, sizeof *skew, PROT_READ, MAP_SHARED, file, 0);
    close(file);
    true_clock = dlsym(RTLD_NEXT, "clock_gettime");
    unsetenv("LD_PRELOAD");
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    int status = true_clock(clock, now);
    if (clock == CLOCK_REALTIME)
        now->tv_sec += *skew;
    return status;
}
