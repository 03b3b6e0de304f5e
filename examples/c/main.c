/* Two exported GEMMs from C, with nothing but the driver. kernels.yaml says how to build this. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gemms.h"

/* With the CUDA toolkit, <cuda.h> declares these. */
int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(void **address, size_t bytes);
int cuMemcpyHtoD_v2(void *to, const void *from, size_t bytes);
int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes);

enum { M = 300, N = 520, K = 72 };

static void expect(int driver, const char *error) {
  if (!driver && !error) return;
  fprintf(stderr, "%s (CUresult %d)\n", error ? error : "a call of the driver failed", driver);
  exit(1);
}

static void check(gemms_status status) { expect(status.driver, status.error); }

static void *on_gpu(const void *contents, size_t bytes) {
  void *address;
  expect(cuMemAlloc_v2(&address, bytes), NULL);
  if (contents) expect(cuMemcpyHtoD_v2(address, contents, bytes), NULL);
  return address;
}

/* Small integers, so that every result has one right value. */
static void *random_bf16(float *values, int count) {
  static uint16_t bits[N * K];
  for (int i = 0; i < count; i++) {
    values[i] = (float)(rand() % 5 - 2);
    memcpy(&bits[i], (const char *)&values[i] + 2, 2);
  }
  return on_gpu(bits, 2 * (size_t)count);
}

int main(void) {
  static float x[M * K], w[N * K], bias[N], y[M * N], sums[M];
  void *context;
  expect(cuInit(0), NULL);
  expect(cuDevicePrimaryCtxRetain(&context, 0), NULL);
  expect(cuCtxSetCurrent(context), NULL);
  for (int n = 0; n < N; n++) bias[n] = (float)n;

  gemms_kernel linear, squares;
  check(gemms_linear_load(&linear));
  check(gemms_squares_load(&squares));

  gemms_linear_args first = gemms_linear_defaults();
  first.a = gemms_matrix(random_bf16(x, M * K), M, K, K);
  first.b = gemms_matrix(random_bf16(w, N * K), N, K, K);
  first.out = gemms_matrix(on_gpu(NULL, sizeof y), M, N, N);
  first.rowvec_bias = (gemms_tensor){on_gpu(bias, sizeof bias), {1, N}, {0, 1}};
  first.alpha = 0.5f;
  check(gemms_linear_launch(&linear, &first, NULL));
  expect(cuMemcpyDtoH_v2(y, first.out.data, sizeof y), NULL);

  gemms_squares_args second = gemms_squares_defaults();
  second.a = first.a, second.b = first.b, second.out = first.out;
  second.sum_sq = on_gpu(NULL, sizeof sums);
  second.workspace_bytes = gemms_squares_workspace_bytes(&second);
  second.workspace = on_gpu(NULL, second.workspace_bytes);
  check(gemms_squares_launch(&squares, &second, NULL));
  expect(cuMemcpyDtoH_v2(sums, second.sum_sq, sizeof sums), NULL);

  int wrong = 0;
  for (int m = 0; m < M; m++) {
    float total = 0;
    for (int n = 0; n < N; n++) {
      float product = 0;
      for (int k = 0; k < K; k++) product += x[m * K + k] * w[n * K + k];
      wrong += y[m * N + n] != product / 2 + bias[n];
      total += product * product;
    }
    wrong += sums[m] != total;
  }
  first.b.shape[2] = K - 8;
  printf("%d wrong values. With another K for B: %s\n", wrong, gemms_linear_launch(&linear, &first, NULL).error);
  check(gemms_unload(&linear));
  check(gemms_unload(&squares));
  return wrong != 0;
}
