#include "export/blas.h"

#include <dlfcn.h>

#include <cstddef>

#include "base/error.h"

namespace nibble::blas {
namespace {

// CBLAS's constants.
constexpr int kRowMajor = 101;
constexpr int kAsItIs = 111;
constexpr int kTransposed = 112;
constexpr int kUpper = 121;

template <class... Arguments>
void call(const char* name, Arguments... arguments) {
  static void* const kLibrary = dlopen("libopenblas.so.0", RTLD_NOW | RTLD_LOCAL);
  void* function = kLibrary == nullptr ? nullptr : dlsym(kLibrary, name);
  if (function == nullptr) {
    fail("calibrating needs OpenBLAS with LAPACK, as libopenblas.so.0. Debian's is in libopenblas0-pthread");
  }
  reinterpret_cast<void (*)(Arguments...)>(function)(arguments...);
}

}  // namespace

void use_threads(int threads) { call("openblas_set_num_threads", threads); }

void add_outer_products(const float* rows, int count, int size, float* sums) {
  call("cblas_ssyrk", kRowMajor, kUpper, kTransposed, size, count, 1.0F, rows, size, 1.0F, sums, size);
}

void subtract_product(int rows, int cols, int inner, const float* left, int left_stride, const float* right,
                      int right_stride, float* results, int results_stride) {
  call("cblas_sgemm", kRowMajor, kAsItIs, kAsItIs, rows, cols, inner, -1.0F, left, left_stride, right, right_stride,
       1.0F, results, results_stride);
}

// LAPACK goes by columns, so its lower triangle is our upper one.
bool factor_inverse(float* matrix, int size) {
  int status = 0;
  for (const char* routine : {"spotrf_", "spotri_", "spotrf_"}) {
    if (status == 0) call(routine, "L", &size, matrix, &size, &status, size_t{1});
  }
  return status == 0;
}

}  // namespace nibble::blas
