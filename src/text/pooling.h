#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "models/model_task.h"
#include "text/chat_model.h"
#include "text/generation_request.h"

// The text side of embedding and reranking: from texts and pairs to prompts, and from pooled rows to results.
namespace nibble {

// What a request asks of all its inputs.
struct PoolingOptions {
  Request engine;  // its salt and its priority
  std::optional<int>
      truncate_to;  // tokens; -1 is the context. A text is cut to that in any case, but token ids only so
  bool truncate_left = false;
  bool add_special_tokens = true;
  std::string instruction;  // for a decoder that scores
  Json template_variables = Json::object();
  const char* field = "input";  // what the client calls the inputs, for its errors
};

// Gathers one request's prompts.
class PoolingInputs {
 public:
  PoolingInputs(const ChatModel& text, const Generator& generator, const TaskRules& task, PoolingOptions options);

  void add_text(std::string_view text);
  void add_tokens(std::vector<int32_t> tokens);
  void add_pair(std::string_view query, std::string_view document);
  // The start of a text, if `tokens` is not 0.
  std::string shortened(std::string_view text, int tokens);

  PreparedRequest take() { return std::move(prepared_); }

 private:
  // How a decoder is shown a pair. `joined` is for clients that write the prompt around the two themselves.
  enum class PairForm : uint8_t { templated, yes_or_no, joined };

  void add(Segments segments);
  void count(std::string_view text);
  bool template_is_for_pairs() const;
  int64_t suffix_tokens(std::span<const int32_t> prompt) const;
  void settle_pair_form(std::string_view query);
  std::string write_pair(std::string_view query, std::string_view document) const;
  std::vector<int32_t> encode_pair(std::string_view query, std::string_view document) const;

  const ChatModel& text_;
  const Generator& generator_;
  const TaskRules& task_;
  PoolingOptions options_;
  Fitting fitting_;
  std::optional<PairForm> pair_form_;
  int64_t suffix_tokens_ = 0;  // that end each pair's prompt, and are never cut
  size_t bytes_ = 0;
  PreparedRequest prepared_;
};

// Keeps the first `dimensions` unless that is 0, and then gives it length 1 if asked to.
void finish_embedding(std::vector<float>& row, int dimensions, bool normalize);
double cosine(std::span<const float> first, std::span<const float> second);
double score_of(std::span<const float> logits, bool sigmoid);

}  // namespace nibble
