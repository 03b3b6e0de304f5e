/* The stand-in for libcuda, with what a whole program needs. */
#include "recording_driver.c"

static void ignore_launch(const void *config, const char *kernel, void **parameters) {}

int cuInit(unsigned flags) { return on_launch = ignore_launch, flags; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = capability, device; }
int cuCtxSetCurrent(void *context) { return context == NULL; }

int cuMemAlloc_v2(uint64_t *address, size_t bytes) {
  static uint64_t next = 1ull << 40;
  *address = next;
  next += (bytes + 511) / 512 * 512;
  return 0;
}
