#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/error.h"

namespace nibble {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

class RopeReader {
 public:
  RopeReader(Config parameters, Config config, int head_dim)
      : parameters_(std::move(parameters)),
        config_(std::move(config)),
        head_dim_(head_dim),
        theta_(key("rope_theta").positive_or(10000)) {
    const Config share = key("partial_rotary_factor");
    const double dims = head_dim * share.positive_or(1);
    if (dims < 2 || dims > head_dim) share.refuse("it must be at most 1, and rotate at least one pair");
    dims_ = static_cast<int>(dims);
  }

  Rope read() {
    const Config type_key = parameters_.any_of({"rope_type", "type"});
    const std::string type = type_key.text_or("default");
    // Proportional RoPE keeps the spacing and the pairing of the whole head.
    start(type == "proportional" ? head_dim_ : dims_);
    if (type == "proportional") {
      slow_down([](size_t, double) { return 1.0; }, parameters_["factor"].positive_or(1));
    } else if (type == "linear") {
      slow_down([](size_t, double) { return 1.0; }, parameters_["factor"].positive());
      extend(trained_context() * parameters_["factor"].positive());
    } else if (type == "dynamic") {
      scale_dynamic();
    } else if (type == "llama3") {
      scale_llama3();
    } else if (type == "longrope" || type == "su" || (type == "yarn" && parameters_["short_factor"])) {
      scale_longrope();
    } else if (type == "yarn") {
      scale_yarn();
    } else if (type != "default") {
      type_key.refuse("nibble implements only default, linear, dynamic, llama3, yarn, longrope and proportional");
    }
    return rope_;
  }

 private:
  Config key(std::string_view name) const {
    return parameters_[name].or_else(config_["rope_parameters"][name]).or_else(config_[name]);
  }
  double trained_context() const { return key("original_max_position_embeddings").positive_or(context()); }
  double context() const { return config_["max_position_embeddings"].positive(); }

  // In float32, as the models were trained: a last-bit difference shows after 100,000 positions.
  void start(int span) {
    rope_.rotary = {.pairs = dims_ / 2, .partner_offset = span / 2};
    for (int pair = 0; pair < dims_ / 2; ++pair) {
      const float exponent = static_cast<float>(2 * pair) / static_cast<float>(span);
      rope_.table.frequencies.push_back(1 / std::pow(static_cast<float>(theta_), exponent));
    }
  }

  // Blends each frequency with itself over `factor`, by the share that `slowed(pair, frequency)` gives the latter.
  template <class Share>
  void slow_down(const Share& slowed, double factor) {
    std::vector<float>& frequencies = rope_.table.frequencies;
    for (size_t pair = 0; pair < frequencies.size(); ++pair) {
      const double share = slowed(pair, frequencies[pair]);
      frequencies[pair] = static_cast<float>(frequencies[pair] * (share / factor + 1 - share));
    }
  }

  void extend(double reach) { rope_.reach = static_cast<int64_t>(std::min<double>(reach, Config::kMaxSize)); }

  // Dynamic NTK scaling starts only past max_position_embeddings.
  void scale_dynamic() {
    if (parameters_["alpha"]) parameters_["alpha"].refuse("nibble implements dynamic scaling only by its factor");
    RopeTable& table = rope_.table;
    table.long_frequencies = table.frequencies;
    table.long_after = config_["max_position_embeddings"].size();
    table.ntk_factor = parameters_["factor"].positive();
    extend(context() * table.ntk_factor);
  }

  void scale_llama3() {
    const double low = parameters_["low_freq_factor"].positive();
    const double high = parameters_["high_freq_factor"].positive();
    const double trained = trained_context();
    slow_down(
        [&](size_t, double frequency) {
          const double turns = trained * frequency / kTurn;
          if (turns <= low) return 1.0;
          return turns >= high ? 0.0 : (high - turns) / (high - low);
        },
        parameters_["factor"].positive());
  }

  void scale_yarn() {
    const double trained = trained_context();
    const double factor = parameters_["factor"].positive_or(context() / trained);
    if (theta_ <= 1) key("rope_theta").refuse("it must be above 1");
    const auto pair_with_turns = [&](std::string_view name, double fallback) {
      const double turns = parameters_[name].number_or(0) > 0 ? parameters_[name].positive() : fallback;
      return dims_ * std::log(trained / (turns * kTurn)) / (2 * std::log(theta_));
    };
    double low = pair_with_turns("beta_fast", 32);
    double high = pair_with_turns("beta_slow", 1);
    if (parameters_["truncate"].flag_or(true)) {
      low = std::floor(low);
      high = std::ceil(high);
    }
    low = std::max(low, 0.0);
    high = std::min(high, dims_ - 1.0);
    const double width = high == low ? 0.001 : high - low;
    slow_down([&](size_t pair, double) { return std::clamp((static_cast<double>(pair) - low) / width, 0.0, 1.0); },
              factor);

    const auto gain = [&](double weight) { return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor); };
    const double own = parameters_["mscale"].number_or(0);
    const double all = parameters_["mscale_all_dim"].number_or(0);
    set_amplitude(own != 0 && all != 0 ? gain(own) / gain(all) : gain(1));
    rope_.latent_gain = static_cast<float>(gain(all) * gain(all));
    extend(trained * factor);
  }

  void scale_longrope() {
    const auto divided = [&](const Config& list) {
      const std::vector<Config> factors = list.items();
      std::vector<float> frequencies = rope_.table.frequencies;
      if (factors.size() != frequencies.size()) list.refuse(fmt::format("it must list {} factors", frequencies.size()));
      for (size_t pair = 0; pair < factors.size(); ++pair) {
        frequencies[pair] /= static_cast<float>(factors[pair].positive());
      }
      return frequencies;
    };
    const double trained = std::clamp<double>(trained_context(), 2, Config::kMaxSize);
    rope_.table = {divided(parameters_["short_factor"]), divided(parameters_["long_factor"]),
                   static_cast<int64_t>(trained)};
    const double factor = parameters_["factor"].positive_or(context() / trained);
    set_amplitude(factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(trained)));
  }

  void set_amplitude(double fallback) {
    rope_.rotary.amplitude = static_cast<float>(parameters_["attention_factor"].positive_or(fallback));
  }

  Config parameters_;
  Config config_;
  int head_dim_;
  double theta_;
  int dims_ = 0;
  Rope rope_;
};

}  // namespace

std::vector<float> RopeTable::frequencies_for(int64_t context) const {
  const auto with_axes = [&](std::vector<float> table) {
    for (const int axis : axes) table.push_back(static_cast<float>(axis));
    return table;
  };
  if (long_after == 0 || context <= long_after) return with_axes(frequencies);
  // Theta grows by stretch^(d / (d - 2)), which leaves the first pair as it is and slows the last by `stretch`.
  const double stretch = 1 + ntk_factor * static_cast<double>(context - long_after) / static_cast<double>(long_after);
  std::vector<float> table = long_frequencies;
  for (size_t pair = 1; pair < table.size(); ++pair) {
    const double share = static_cast<double>(pair) / static_cast<double>(table.size() - 1);
    table[pair] = static_cast<float>(table[pair] / std::pow(stretch, share));
  }
  return with_axes(table);
}

Config rope_parameters(const Config& config, std::string_view layer_type) {
  const Config scaling = config["rope_scaling"];
  const Config parameters = config["rope_parameters"];
  if (const Config own = parameters[layer_type].or_else(scaling[layer_type]); own.is_object()) return own;
  return scaling.or_else(parameters);
}

Rope read_rope(const Config& parameters, const Config& config, int head_dim) {
  return RopeReader(parameters, config, head_dim).read();
}

}  // namespace nibble
