/* Stands in for the CUDA runtime under a kernel's native host code, and hands each launch to Python.
 *
 * PARAMETERS and ARGUMENTS are defined on the command line: the host function's C types, and its arguments as members
 * of `values`. */

#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>

typedef union {
    uint64_t integer;
    float f32;
    double f64;
} Scalar;
typedef void (*Recorder)(const void *config, const char *kernel, void **params);

static Recorder recorder;
static sigjmp_buf escape;

int _cudaLaunchKernelEx(const void *config, const char *kernel, void **params) {
    recorder(config, kernel, params);
    return 0;
}

/* A kernel's handle is its name, which the caller keeps only on its stack. */
int _cudaLibraryGetKernel(char **kernel, void *library, const char *name) { return !(*kernel = strdup(name)); }
int _cudaLibraryLoadData(void **library) { return *library = 0, 0; }
int _cudaGetDevice(int *device) { return *device = 0; }
int _cudaDeviceGetAttribute(int *value) { return *value = 0; }
int _cuKernelGetAttribute(int *value) { return *value = 0; }
int _cudaFuncSetAttribute(void) { return 0; }
int _cudaKernelSetAttributeForDevice(void) { return 0; }

/* Rounds to bfloat16, which comes back in the low half of a float's register. libgcc has it only from version 13. */
float __truncsfbf2(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t kept = bits >> 16, dropped = bits & 0xFFFF;
    bits = value != value ? kept | 0x40 : kept + (dropped > 0x8000 || (dropped == 0x8000 && kept & 1));
    memcpy(&value, &bits, sizeof bits);
    return value;
}

/* The driver's encoding is its own. This gives the descriptor that the DSL writes for a TMA atom, field by field. */
int _cuTensorMapEncodeTiled(uint32_t *map, int type, int rank, uint64_t address, const uint64_t *extents,
                            const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                            int swizzle, int promotion, int fill) {
    static const int sizes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4}, codes[] = {0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 8, 7, 8};
    double span = (double)extents[0] * sizes[type];
    memset(map, 0, 128);
    memcpy(map, &address, 8);
    for (int i = 0; i < rank; i++) {
        map[8 + i] = extents[i] - 1;
        map[13] |= (steps[i] - 1) << 3 * i;
        ((uint8_t *)map)[55 + i] = box[i] - 1;
        if (i == 0) continue;
        map[2 + i] = strides[i - 1] >> 4;
        map[7] |= strides[i - 1] >> 36 << 4 * (i - 1);
        span += (double)(extents[i] - 1) * strides[i - 1];
    }
    map[2] = 2 | (rank - 1) << 4 | codes[type] << 7 | swizzle << 13 | fill << 15 | (type > 10) << 16 | promotion << 17;
    map[2] |= (span >= 131072) << 21;
    return 0;
}

void cuda_dialect_assert_success(int status) {
    if (status) raise(SIGTRAP);
}

static void on_fault(int number) { siglongjmp(escape, 1); }

/* Returns the host function's result, or -1 if it divided by zero or trapped. */
int oracle_run(int (*host)(PARAMETERS), const Scalar *values, Recorder record) {
    static const int faults[] = {SIGFPE, SIGILL, SIGTRAP};
    enum { COUNT = sizeof faults / sizeof *faults };
    struct sigaction ours = {.sa_handler = on_fault}, theirs[COUNT];
    int result;

    recorder = record;
    for (int i = 0; i < COUNT; i++) sigaction(faults[i], &ours, &theirs[i]);
    if (sigsetjmp(escape, 1))
        result = -1;
    else
        result = host(ARGUMENTS);
    for (int i = 0; i < COUNT; i++) sigaction(faults[i], &theirs[i], 0);
    return result;
}
