#pragma once

#include "backend/cuda/kernels/launcher.h"
#include "backend/cuda/kernels/step_view.h"
#include "backend/cuda/kernels/views.h"

// The small ops on rows. plan/program/ops.h says what they compute.
namespace nibble::cuda {

struct Embedding {
  MatrixView table;
  const int32_t* tokens = nullptr;
  const int32_t* feeds = nullptr;  // for each row, kAbsent or where in `sampled` its token is
  const float* sampled = nullptr;
  StepView step;
  EmbedOp op;
  Rows output;
};

struct Addition {
  Rows input;
  NormView norm;
  int width = 0;
  int run_width = 0;
  Rows output;
  bool accumulate = false;
  const float* scale = nullptr;  // or none
  float factor = 1;
  const int32_t* row_map = nullptr;  // or the input's row for each row
};

// One NormSpan.
struct SpanNorm {
  Rows values;  // from its first column
  int run = 0;
  int runs = 0;
  NormView norm;
  Rows means;  // from its own column, or none
  float share = 0;
};

struct LayerNorm {
  Rows values;
  int width = 0;
  NormView norm;
  const float* bias = nullptr;
};

// Of an Activation that ignores its value.
struct PlainActivation {
  Rows values;
  int width = 0;
  Activation kind = Activation::gelu;
};

// Pointers to what a RescaleOp lacks are null.
struct Rescaling {
  Rows input;
  Rows output;
  int width = 0;
  const float* offsets = nullptr;
  const float* factors = nullptr;
  const float* low = nullptr;
  const float* high = nullptr;
};

struct PooledRows {
  Rows input;
  PoolOp op;
  StepView step;
  const int32_t* output_rows = nullptr;  // null if every row has an output
  float* results = nullptr;
};

struct Modulation {
  Rows values;
  Rows factors;
  int width = 0;
  Gating gating;
};

// The same `bytes`, a multiple of kChunkBytes, in each plane.
struct PlaneCopy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  int64_t bytes = 0;
  int64_t plane_bytes = 0;
};

void embed_rows(Launcher& launcher, const Embedding& embedding, int rows);
void add_rows(Launcher& launcher, const Addition& addition, int rows);
void sum_squares(Launcher& launcher, const SpanNorm& span, int rows);
void normalize_rows(Launcher& launcher, const SpanNorm& span, int rows);
void layer_norm_rows(Launcher& launcher, const LayerNorm& norm, int rows);
void activate_rows(Launcher& launcher, const PlainActivation& activation, int rows);
void rescale_rows(Launcher& launcher, const Rescaling& rescaling, int rows);
void pool_rows(Launcher& launcher, const PooledRows& pooled, int outputs);
void modulate_rows(Launcher& launcher, const Modulation& modulation, int rows);
void copy_planes(Launcher& launcher, const PlaneCopy& copy, int planes);

}  // namespace nibble::cuda
