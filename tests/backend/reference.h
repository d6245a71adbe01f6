#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "backend/step.h"
#include "models/blocks.h"
#include "quant/matrix_source.h"
#include "quant/transforms.h"

// What the ops mean, in double precision. Each number carries the variance that a device's roundings may give it, so
// that tolerances follow from the arithmetic.
namespace nibble::testing {

struct Value {
  double mean = 0;  // NaN where the reference was not computed
  double variance = 0;
};

using Row = std::vector<Value>;

// The largest relative error of each rounding that a device may make.
struct Rounding {
  double arithmetic = 0;  // a few float32 operations
  double operand = 0;     // of an input or a weight, on its way into a product
  double storage = 0;     // in a buffer that is not float32
  double attention = 0;   // of queries, keys, values and softmax weights
  // The CPU's ways of rounding a product's inputs: to int8 for packed weights, and to bf16 for bf16 ones.
  bool narrow_inputs = false;
  bool int16 = false;  // both sides of a dense product, each row scaled to one length
  bool w8a8 = false;   // a product's input takes the matrix's 8-bit codes, with a scale for the row
};

Row exact(std::span<const float> values);
Value rounded(Value value, double relative_error);
Value operator+(Value a, Value b);
Value operator*(Value a, Value b);

struct PlainNorm {
  std::vector<float> weight;  // or empty
  float epsilon = 0;
};

Row normalize(Row row, const std::optional<PlainNorm>& norm);
Value activate(Activation activation, Value gate, Value up);
Row activate(Activation activation, const Row& gates, const Row& ups);

class PlainMatrix {
 public:
  // Computes about `most_rows` of the results, among them the first and the last few.
  PlainMatrix(const MatrixSource& source, std::vector<float> bias, Transforms transforms, int64_t most_rows);

  Row multiply(const Row& input, const Rounding& rounding) const;

 private:
  Encoding encoding_;
  std::vector<float> bias_;
  Transforms transforms_;
  std::vector<int64_t> rows_;
  std::vector<float> weights_;
};

struct PlainRouter {
  RouterMath math;
  std::vector<float> selection_bias;  // or empty
  std::vector<float> expert_factors;  // likewise

  struct Choice {
    int expert = 0;
    double weight = 0;
  };
  std::vector<Choice> choose(std::span<const float> logits) const;
};

struct PlainAttention {
  AttentionMath math;
  std::optional<PlainNorm> q_norm;
  std::optional<PlainNorm> k_norm;
  std::optional<PlainNorm> v_norm;
  std::vector<float> frequencies;
  std::vector<float> sinks;  // or empty
  bool fp8 = false;
  float key_scale = 1;
  float value_scale = 1;

  // With M-RoPE, the axis of each pair; and how the rows at each position differ from text.
  std::vector<int> axes;
  std::function<RowPlace(int position)> place_at = [](int) { return RowPlace(); };

  // One sequence's keys and values: [kv head][position * head_dim + dim].
  struct History {
    std::vector<Row> keys;
    std::vector<Row> values;
  };

  void remember(std::span<const float> projected, int position, const Rounding& rounding, History& history) const;
  // A bidirectional mask sees all of the history.
  Row attend(std::span<const float> projected, int position, const Rounding& rounding, const History& history) const;
};

struct PlainLatent {
  LatentMath math;
  PlainNorm norm;
  std::vector<float> frequencies;
  std::vector<const PlainMatrix*> key_ups;
  std::vector<const PlainMatrix*> value_ups;
  float fp8_scale = 0;  // or the cache is not FP8

  struct History {
    Row keys;
    Row latents;
  };

  void remember(std::span<const float> latent, int position, const Rounding& rounding, History& history) const;
  Row attend(std::span<const float> queries, int position, const Rounding& rounding, const History& history) const;
};

}  // namespace nibble::testing
