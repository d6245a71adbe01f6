#pragma once

// Linear algebra on row-major floats, by OpenBLAS. It is opened at first use, as only calibration needs it.
namespace nibble::blas {

// Throws an Error if it is not installed.
void use_threads(int threads);

// The upper triangle of sums [size, size] gains that of rows' rows, with `rows` as [count, size].
void add_outer_products(const float* rows, int count, int size, float* sums);

// results [rows, cols] -= left [rows, inner] * right [inner, cols]
void subtract_product(int rows, int cols, int inner, const float* left, int left_stride, const float* right,
                      int right_stride, float* results, int results_stride);

// Turns the upper triangle of a symmetric H into the U for which U'U is its inverse. False unless H is positive
// definite.
bool factor_inverse(float* matrix, int size);

}  // namespace nibble::blas
