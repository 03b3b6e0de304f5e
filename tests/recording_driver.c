/* A stand-in for libcuda, which hands each launch and memset to the test. */
#include <stddef.h>
#include <stdint.h>

int capability[2] = {9, 0};
void (*on_launch)(const void *config, const char *kernel, void **parameters);
void (*on_memset)(uint64_t address, size_t bytes);

int cuCtxGetDevice(int *device) { return *device = 0; }
int cuModuleUnload(void *module) { return module == NULL; }
int cuFuncSetAttribute(void *function, int attribute, int value) { return !function || !attribute || !value; }
int cuFuncGetAttribute(int *value, int attribute, void *function) { return *value = !attribute || !function; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == 16 ? 132 : attribute == 97 ? 227 * 1024 : capability[attribute - 75];
  return device;
}

int cuModuleLoadData(const void **module, const char *image) {
  *module = image;
  return image[1] != 'E';
}

int cuModuleGetFunction(const void **function, void *module, const char *name) {
  *function = name;
  return module == NULL;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) {
  *blocks = 1;
  return 0;
}

int cuOccupancyMaxActiveClusters(int *clusters, void *function, const unsigned *grid) {
  *clusters = 132 / (int)(grid[0] * grid[1] * grid[2]);
  return function == NULL;
}

int cuMemsetD8Async(uint64_t address, unsigned char value, size_t bytes) {
  on_memset(address, bytes);
  return value;
}

int cuLaunchKernelEx(const void *config, const char *function, void **parameters) {
  on_launch(config, function, parameters);
  return 0;
}
