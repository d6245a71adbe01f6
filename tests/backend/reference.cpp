#include "backend/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "base/numbers.h"
#include "quant/sources/decode_source.h"

namespace nibble::testing {
namespace {

constexpr double kNoSink = -std::numeric_limits<double>::infinity();

double square(double x) { return x * x; }
double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Of an error that is uniform up to `bound` either way.
double uniform_variance(double bound) { return square(bound) / 3; }

Row rotate_runs(const Rotation& rotation, const Row& row, const Rounding& rounding) {
  if (!rotation) return row;
  const auto size = static_cast<size_t>(rotation.size);
  const double normalizer = 1 / std::sqrt(rotation.size);
  Row result(row.size());
  for (size_t from = 0; from < row.size(); ++from) {
    const Value value = rounded(row[from], rounding.operand);
    for (size_t to = 0; to < size; ++to) {
      const double hadamard = std::popcount(from % size & to) % 2 == 0 ? normalizer : -normalizer;
      const double factor = rotation.matrix ? (*rotation.matrix)[from % size * size + to] : hadamard;
      Value& sum = result[from / size * size + to];
      sum = sum + value * Value{factor};
    }
  }
  return result;
}

Row place_head(const PlainAttention& layer, std::span<const float> values, const std::optional<PlainNorm>& norm,
               int position, const Rounding& rounding) {
  const Rotary& rotary = layer.math.rotary;
  Row head = layer.math.norm_after_rotary ? exact(values) : normalize(exact(values), norm);
  for (int pair = 0; pair < rotary.pairs; ++pair) {
    const int shift = rotary.by_axis ? layer.place_at(position).shifts.at(layer.axes[pair]) : 0;
    const double angle = static_cast<float>(position + shift) * layer.frequencies[pair];
    const double cosine = std::cos(angle) * rotary.amplitude;
    const double sine = std::sin(angle) * rotary.amplitude;
    const int offset = rotary.adjacent ? 1 : rotary.partner_offset;
    const int dim = pair / offset * 2 * offset + pair % offset;
    Value& first = head[dim];
    Value& second = head[dim + offset];
    const double variance = uniform_variance(rounding.arithmetic * std::hypot(first.mean, second.mean));
    const Value turned = {first.mean * cosine - second.mean * sine, variance};
    second = {second.mean * cosine + first.mean * sine, variance};
    first = turned;
  }
  return layer.math.norm_after_rotary ? normalize(head, norm) : head;
}

double nearest_e4m3(double value) {
  const double size = std::min(std::fabs(value), 448.0);
  const double step = std::ldexp(1.0, std::ilogb(std::max(size, 0x1p-6)) - 3);
  return std::copysign(std::nearbyint(size / step) * step, value);
}

// A value near the middle of two codes may rightly become either.
Value through_codes(Value value, double scale, const Rounding& rounding, double (*nearest)(double) = nearest_e4m3) {
  const double doubt = 3 * std::sqrt(rounded(value, rounding.attention).variance);
  const double gap = nearest((value.mean + doubt) / scale) - nearest((value.mean - doubt) / scale);
  return {nearest(value.mean / scale) * scale, square(gap * scale / 3)};
}

void quantize_row(Row& row, CodeKind codes, const Rounding& rounding) {
  const Value largest = std::ranges::max(row, {}, [](Value value) { return std::fabs(value.mean); });
  const double scale = std::fabs(largest.mean) / (codes == CodeKind::fp8 ? 448 : 127);
  for (Value& value : row) {
    value.variance += largest.variance * square(value.mean / largest.mean);
    value = through_codes(
        value, scale, rounding,
        codes == CodeKind::fp8 ? nearest_e4m3 : +[](double code) { return std::nearbyint(code); });
  }
}

// The softmax of a query over the positions from `first`. Each weight's variance is relative.
Row softmax_weights(const Row& query, const Row& keys, int first, int position, double sink = kNoSink, double cap = 0) {
  Row weights(position - first + 1);
  double largest = sink;
  for (size_t index = 0; index < weights.size(); ++index) {
    const Value* key = &keys[(first + index) * query.size()];
    for (size_t dim = 0; dim < query.size(); ++dim) weights[index] = weights[index] + query[dim] * key[dim];
    if (cap != 0) {
      weights[index] = {cap * std::tanh(weights[index].mean / cap),
                        weights[index].variance + uniform_variance(cap * 0x1p-20)};
    }
    largest = std::max(largest, weights[index].mean);
  }
  double total = std::exp(sink - largest);
  for (Value& weight : weights) total += weight.mean = std::exp(weight.mean - largest);
  for (Value& weight : weights) weight.mean /= total;
  return weights;
}

// Positions that hold one token are rounded alike, so their errors add up rather than average out.
struct Repeats {
  const Value* values = nullptr;
  double weight = 0;
  double weight_deviation = 0;
};

std::vector<Repeats> merge_repeats(const Row& weights, const Value* values, size_t dims) {
  std::vector<Repeats> all;
  for (size_t index = 0; index < weights.size(); ++index, values += dims) {
    auto same = std::ranges::find_if(all, [&](const Repeats& other) {
      return std::equal(values, values + dims, other.values, [](Value a, Value b) { return a.mean == b.mean; });
    });
    if (same == all.end()) same = all.insert(same, {values});
    same->weight += weights[index].mean;
    same->weight_deviation += weights[index].mean * std::sqrt(weights[index].variance);
  }
  return all;
}

Row weigh_values(const Row& weights, const Value* values, size_t dims, const Rounding& rounding) {
  const std::vector<Repeats> tokens = merge_repeats(weights, values, dims);
  Row sums(dims);
  for (const Repeats& token : tokens) {
    const Value weight = rounded({token.weight}, rounding.attention);
    for (size_t dim = 0; dim < dims; ++dim) sums[dim] = sums[dim] + weight * token.values[dim];
  }
  // An error in a score moves the result along the difference between that position's value and the result.
  for (const Repeats& token : tokens) {
    for (size_t dim = 0; dim < dims; ++dim) {
      sums[dim].variance += square(token.weight_deviation * (token.values[dim].mean - sums[dim].mean));
    }
  }
  return sums;
}

}  // namespace

Row exact(std::span<const float> values) {
  Row row;
  for (const float value : values) row.push_back({value});
  return row;
}

Value rounded(Value value, double relative_error) {
  return {value.mean, value.variance + uniform_variance(value.mean * relative_error)};
}

Value operator+(Value a, Value b) { return {a.mean + b.mean, a.variance + b.variance}; }

Value operator*(Value a, Value b) {
  return {a.mean * b.mean, square(a.mean) * b.variance + square(b.mean) * a.variance + a.variance * b.variance};
}

Row normalize(Row row, const std::optional<PlainNorm>& norm) {
  if (!norm) return row;
  double squares = 0;
  for (const Value& value : row) squares += square(value.mean);
  const double factor = 1 / std::sqrt(squares / static_cast<double>(row.size()) + norm->epsilon);
  for (size_t at = 0; at < row.size(); ++at) {
    row[at] = row[at] * Value{factor * (norm->weight.empty() ? 1 : norm->weight[at])};
  }
  return row;
}

Value activate(Activation activation, Value gate, Value up) {
  const auto curve = [&](double g) {
    if (activation == Activation::silu) return g * sigmoid(g);
    if (activation == Activation::gelu) return g * (1 + std::erf(g / std::numbers::sqrt2)) / 2;
    if (activation == Activation::tanh) return std::tanh(g);
    if (activation == Activation::relu) return std::max(g, 0.0);
    if (activation == Activation::gelu_tanh || activation == Activation::plain_gelu_tanh) {
      return g * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g))) / 2;
    }
    g = std::min<double>(g, kSwishLimit);
    return g * sigmoid(kSwishSlope * g);
  };
  if (activation == Activation::clamped_swish) up.mean = std::clamp<double>(up.mean, -kSwishLimit, kSwishLimit) + 1;
  if (ignores_value(activation)) up = {1};
  // The curves bend, so their slope is taken over the whole likely range.
  const double middle = curve(gate.mean);
  const double reach = 6 * std::sqrt(gate.variance);
  const double change =
      std::max(std::fabs(curve(gate.mean + reach) - middle), std::fabs(curve(gate.mean - reach) - middle));
  // In float32, 1 + tanh(x) cancels to an absolute error.
  return Value{middle,
               square(change / 6) + uniform_variance(activation == Activation::tanh ? 0x1p-23 : gate.mean * 0x1p-23)} *
         up;
}

Row activate(Activation activation, const Row& gates, const Row& ups) {
  Row results;
  for (size_t at = 0; at < gates.size(); ++at) results.push_back(activate(activation, gates[at], ups[at]));
  return results;
}

PlainMatrix::PlainMatrix(const MatrixSource& source, std::vector<float> bias, Transforms transforms, int64_t most_rows)
    : encoding_(source.encoding()), bias_(std::move(bias)), transforms_(std::move(transforms)) {
  const int64_t rows = encoding_.rows;
  for (int64_t row = 0; row < rows; ++row) {
    const bool drawn = static_cast<int64_t>(mix_bits(row) % rows) < most_rows;
    if (!drawn && row >= 4 && row < rows - 4 && !transforms_.output) continue;
    rows_.push_back(row);
    const std::vector<float> decoded = decode_rows(source, row, 1);
    weights_.insert(weights_.end(), decoded.begin(), decoded.end());
  }
}

Row PlainMatrix::multiply(const Row& input, const Rounding& rounding) const {
  const int64_t width = encoding_.inputs;
  Row padded(width);
  for (size_t at = 0; at < input.size(); ++at) {
    const double factor = transforms_.input_factors.empty() ? 1 : transforms_.input_factors[at];
    padded[transforms_.input.before + at] = input[at] * Value{factor};
  }
  padded = rotate_runs(transforms_.input, padded, rounding);
  if (rounding.w8a8) quantize_row(padded, encoding_.codes, rounding);

  double largest = 0;
  for (const Value& value : padded) largest = std::max(largest, std::fabs(value.mean));
  const double int8_variance = rounding.narrow_inputs && !encoding_.dense() ? uniform_variance(largest / 254) : 0;
  const double bf16_error = rounding.narrow_inputs && encoding_.codes == CodeKind::bf16 ? 0x1p-8 : 0;
  // Of the input and the weight, and of a long sum, which FP8 tensor cores keep in 14 bits.
  const double sum_error = rounding.w8a8 && encoding_.codes == CodeKind::fp8 ? 0x1p-13 : 0x1p-24;
  const double error = std::hypot(std::numbers::sqrt2 * rounding.operand, bf16_error, sum_error * std::sqrt(width));
  // For each unit of a row's squared length.
  const double int16_variance = rounding.int16 && encoding_.dense() ? uniform_variance(0.5 / 32760) : 0;
  double input_squares = 0;
  for (const Value& value : padded) input_squares += square(value.mean);
  std::vector<double> means;
  std::vector<double> variances;
  for (const Value& value : padded) {
    means.push_back(value.mean);
    variances.push_back(rounded(value, error).variance + int8_variance + 2 * int16_variance * input_squares);
  }

  Row results(encoding_.rows, {std::numeric_limits<double>::quiet_NaN()});
  for (size_t index = 0; index < rows_.size(); ++index) {
    const float* weights = &weights_[index * width];
    double mean = 0;
    double variance = 0;
#pragma omp simd reduction(+ : mean, variance)
    for (int64_t col = 0; col < width; ++col) {
      mean += weights[col] * means[col];
      variance += square(weights[col]) * variances[col];
    }
    const Value bias = rounded({bias_.empty() ? 0 : bias_[rows_[index]]}, rounding.arithmetic);
    results[rows_[index]] = rounded({mean, variance}, rounding.operand) + bias;
  }
  results = rotate_runs(transforms_.output, results, rounding);
  return {results.begin() + transforms_.output.before, results.end() - transforms_.output.after};
}

std::vector<PlainRouter::Choice> PlainRouter::choose(std::span<const float> logits) const {
  std::vector<double> ranks;
  std::vector<double> scores;
  for (const double logit : logits) {
    ranks.push_back(math.logit_cap == 0 ? logit : math.logit_cap * std::tanh(logit / math.logit_cap));
    scores.push_back(math.score == RouterScore::sigmoid ? sigmoid(ranks.back()) : std::exp(ranks.back()));
  }
  const double all = math.score == RouterScore::softmax ? std::accumulate(scores.begin(), scores.end(), 0.0) : 1;
  for (double& score : scores) score /= all;
  for (size_t expert = 0; expert < selection_bias.size(); ++expert) {
    ranks[expert] = scores[expert] + selection_bias[expert];
  }
  std::vector<std::pair<double, int>> groups;  // the best first
  for (int group = 0; group < math.groups && math.groups > 1; ++group) {
    std::vector own(&ranks[size_t{1} * group * math.group_size()],
                    &ranks[size_t{1} * group * math.group_size()] + math.group_size());
    std::ranges::sort(own, std::greater());
    groups.emplace_back(-own[0] - own[1], group);
  }
  std::ranges::sort(groups);
  for (int place = math.top_groups; place < std::ssize(groups); ++place) {
    std::fill_n(&ranks[size_t{1} * groups[place].second * math.group_size()], math.group_size(),
                -std::numeric_limits<double>::infinity());
  }
  std::vector<Choice> choices;
  double chosen = 0;
  while (std::ssize(choices) < math.top_k) {
    const auto expert = static_cast<int>(std::ranges::max_element(ranks) - ranks.begin());
    ranks[expert] = -std::numeric_limits<double>::infinity();
    choices.push_back({expert, scores[expert] * math.scale * (expert_factors.empty() ? 1 : expert_factors[expert])});
    chosen += scores[expert];
  }
  for (Choice& choice : choices) choice.weight /= math.renormalize ? chosen : 1;
  return choices;
}

void PlainAttention::remember(std::span<const float> projected, int position, const Rounding& rounding,
                              History& history) const {
  const auto cached = [&](Value value, double scale) {
    return rounded(fp8 ? through_codes(value, scale, rounding) : value, rounding.attention);
  };
  history.keys.resize(math.kv_heads);
  history.values.resize(math.kv_heads);
  for (int head = 0; head < math.kv_heads; ++head) {
    const int key_start = math.q_width() + head * math.head_dim;
    const int value_start = key_start + (math.kv_source == KvSource::v_from_k ? 0 : math.k_width());
    for (const Value key : place_head(*this, projected.subspan(key_start, math.head_dim), k_norm, position, rounding)) {
      history.keys[head].push_back(cached(key, key_scale));
    }
    for (const Value value : normalize(exact(projected.subspan(value_start, math.head_dim)), v_norm)) {
      history.values[head].push_back(cached(value, value_scale));
    }
  }
}

Row PlainAttention::attend(std::span<const float> projected, int position, const Rounding& rounding,
                           const History& history) const {
  const size_t dims = math.head_dim;
  const int first = math.mask.first_visible(position);
  const int last = math.mask.kind == MaskKind::bidirectional
                       ? static_cast<int>(history.keys[0].size() / dims) - 1
                       : position + (math.sees_whole_images ? place_at(position).ahead : 0);
  const int periods = math.temperature_period == 0 ? 0 : (position + math.temperature_offset) / math.temperature_period;
  const double factor = math.score_scale * (1 + math.temperature_gain * std::log(1 + periods));
  const std::span<const float> gates = projected.last(math.gate_width());
  Row results;
  for (int head = 0; head < math.q_heads; ++head) {
    const int kv_head = head / (math.q_heads / math.kv_heads);
    Row query =
        place_head(*this, projected.subspan(size_t{1} * head * math.q_stride(), dims), q_norm, position, rounding);
    for (Value& value : query) value = rounded(value * Value{factor}, rounding.attention);
    const double sink = sinks.empty() ? kNoSink : sinks[head];
    const Row weights = softmax_weights(query, history.keys[kv_head], first, last, sink, math.score_cap);
    for (Value value : weigh_values(weights, &history.values[kv_head][first * dims], dims, rounding)) {
      if (math.gate != OutputGate::none) {
        const double gate = math.gate == OutputGate::after_query
                                ? projected[results.size() + (head + 1) * dims]
                                : gates[math.gate == OutputGate::per_head ? head : results.size()];
        value = value * Value{math.sigmoid_gate ? sigmoid(gate) : std::log1p(std::exp(gate))};
      }
      results.push_back(rounded(value, rounding.attention));
    }
  }
  return results;
}

void PlainLatent::remember(std::span<const float> latent, int position, const Rounding& rounding,
                           History& history) const {
  Row key = normalize(exact(latent.first(math.rank)), norm);
  const PlainAttention rope{.math = {.rotary = math.rotary}, .frequencies = frequencies};
  std::ranges::copy(place_head(rope, latent.last(math.rope_dim), std::nullopt, position, rounding),
                    std::back_inserter(key));
  for (Value& value : key) {
    value = rounded(fp8_scale == 0 ? value : through_codes(value, fp8_scale, rounding), rounding.attention);
  }
  history.keys.insert(history.keys.end(), key.begin(), key.end());
  history.latents.insert(history.latents.end(), key.begin(), key.begin() + math.rank);
}

Row PlainLatent::attend(std::span<const float> queries, int position, const Rounding& rounding,
                        const History& history) const {
  const PlainAttention rope{.math = {.rotary = math.rotary}, .frequencies = frequencies};
  Row results;
  for (size_t head = 0; head < key_ups.size(); ++head) {
    const std::span<const float> own = queries.subspan(head * math.query_dim(), math.query_dim());
    Row query = key_ups[head]->multiply(exact(own.first(math.free_dim)), rounding);
    std::ranges::copy(place_head(rope, own.last(math.rope_dim), std::nullopt, position, rounding),
                      std::back_inserter(query));
    for (Value& value : query) value = rounded(value * Value{math.score_scale}, rounding.attention);
    const Row weights = softmax_weights(query, history.keys, 0, position);
    const Row mean = weigh_values(weights, history.latents.data(), math.rank, rounding);
    std::ranges::copy(value_ups[head]->multiply(mean, rounding), std::back_inserter(results));
  }
  return results;
}

}  // namespace nibble::testing
