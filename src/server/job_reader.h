#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "server/api/fields.h"
#include "server/job.h"
#include "server/server.h"
#include "text/grammar/grammar.h"

namespace nibble {

inline constexpr int kMaxSamples = 128;
inline constexpr size_t kMaxChoices = 2048;
inline constexpr size_t kMaxPromptTokensInJob = size_t{1} << 24;
inline constexpr size_t kMaxPromptLogprobs = size_t{1} << 22;

// Turns request bodies into jobs, which can take seconds. Any thread may use it.
class JobReader {
 public:
  JobReader(const ServerOptions& options, const ServedModel& model);

  Job read_completion(const Json& body) const;
  Job read_chat(const Json& body) const;
  // These two give the response.
  Json tokenize(const Json& body) const;
  Json detokenize(const Json& body) const;

 private:
  void check_model_name(const Fields& fields) const;
  std::string render_chat(const Fields& fields) const;
  std::vector<int32_t> encode(const Fields& fields, std::string_view text, bool chat) const;
  std::vector<Prompt> read_prompts(const Fields& fields) const;
  std::optional<int> read_logprob_count(const Fields& fields, const char* name) const;
  Job read_common(const Fields& fields) const;
  int fit_to_context(const Fields& fields, const Job& job, Prompt& prompt) const;
  std::vector<std::shared_ptr<TokenFilter>> make_filters(const Fields& fields, const Job& job,
                                                         const std::optional<Grammar>& grammar) const;
  void add_requests(const Fields& fields, const std::optional<Grammar>& grammar, Job& job) const;

  const ServerOptions& options_;
  const ServedModel& model_;
  std::vector<int32_t> end_tokens_;
  std::optional<GrammarCompiler> grammars_;
};

}  // namespace nibble
