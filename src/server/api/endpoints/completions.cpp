#include <algorithm>
#include <unordered_set>
#include <utility>

#include "base/utf8.h"
#include "server/api/request/openai_request.h"
#include "server/api/request/output_grammar.h"
#include "server/api/routes.h"

namespace nibble {
namespace {

constexpr int kDefaultMaxTokens = 16;
constexpr size_t kMaxChoices = 2048;
constexpr size_t kMaxEchoBytes = size_t{64} << 20;

std::vector<Prompt> read_prompts(const Fields& fields, int choices, int vocab_size) {
  const auto read_one = [&](const Json& one) {
    if (one.is_string()) return Prompt{.text = one.get<std::string>()};
    if (!one.is_array()) fields.refuse_value("prompt", "a string, a list of token ids, or a list of either");
    return Prompt{.tokens = read_tokens(one, "prompt", vocab_size)};
  };
  const Json& given = fields.get("prompt");
  if (!given.is_array() || given.empty() || given.front().is_number()) return {read_one(given)};
  if (given.size() * choices > kMaxChoices) {
    refuse("prompt", "the number of prompts, times n, is more than {}", kMaxChoices);
  }
  std::vector<Prompt> prompts;
  for (const Json& one : given) prompts.push_back(read_one(one));
  return prompts;
}

// Leaves in each prompt's text what its choices begin with.
void settle_echoes(bool echo, PreparedRequest& prepared) {
  const Tokenizer* tokenizer = prepared.rules.tokenizer;
  size_t bytes = 0;
  for (Prompt& prompt : prepared.prompts) {
    if (!echo || tokenizer == nullptr) {
      prompt.text = "";
    } else if (!prompt.text || prompt.text->empty()) {
      prompt.text = tokenizer->decode(prompt.tokens);
    }
    bytes += prompt.text->size() * prepared.requests.front().choices;
    if (bytes > kMaxEchoBytes) {
      refuse("echo", "the prompts, times n, are more than {} to echo", format_bytes(kMaxEchoBytes));
    }
  }
}

class CompletionWriter final : public OpenAiWriter {
 public:
  // Takes the job's prompts.
  CompletionWriter(Job& job, OpenAiFormat format)
      : OpenAiWriter(job, std::move(format), "text_completion"),
        prompts_(std::move(job.prepared.prompts)),
        choices_per_prompt_(job.prepared.requests.front().choices),
        written_(prompts_.size() * choices_per_prompt_) {}

  std::string whole(std::span<const ChoiceOutput> choices, const Usage& usage) override {
    JsonWriter json;
    json.object([&] {
      write_envelope(json, [&] {
        for (size_t i = 0; i < choices.size(); ++i) write_choice(json, i, choices[i]);
      });
      write_usage(json, usage);
    });
    return json.take();
  }

  std::string events(size_t choice, const ChoiceOutput& output, const Usage& usage) override {
    JsonWriter json;
    json.event([&] {
      write_envelope(json, [&] { write_choice(json, choice, output); });
      if (format().continuous_usage) write_usage(json, usage);
    });
    return json.take();
  }

 private:
  struct Written {
    bool begun = false;
    size_t characters = 0;
  };

  void write_choice(JsonWriter& json, size_t index, const ChoiceOutput& output) {
    const Prompt& prompt = prompts_[index / choices_per_prompt_];
    const bool first = !std::exchange(written_[index].begun, true);
    json.object([&] {
      json.field("index", index);
      json.field("text", (first ? *prompt.text : "") + output.reply.joined(ReplyEvent::Kind::content));
      if (format().logprobs) {
        const Prompt* echoed = first && format().echo ? &prompt : nullptr;
        json.key("logprobs").object([&] { write_logprobs(json, echoed, output, written_[index].characters); });
      } else {
        json.field("logprobs", nullptr);
      }
      write_ending(json, output);
      if (!format().stream) write_prompt_logprobs(json, output);
      if (format().token_ids && first) json.field("prompt_token_ids", prompt.tokens);
    });
  }

  // Four lists, each with an item for every token. A prompt's first token has no score.
  void write_logprobs(JsonWriter& json, const Prompt* echoed, const ChoiceOutput& output, size_t& offset) const {
    const auto write_list = [&](std::string_view name, FunctionRef<void(int32_t, const ScoredToken*)> write_item) {
      json.key(name).list([&] {
        if (echoed != nullptr) {
          write_item(echoed->tokens.front(), nullptr);
          for (const ScoredToken& scored : output.prompt_scores) write_item(scored.token, &scored);
        }
        for (const ScoredToken& scored : output.tokens) write_item(scored.token, &scored);
      });
    };
    write_list("text_offset", [&](int32_t token, const ScoredToken* /*scored*/) {
      json.value(offset);
      offset += count_characters(token_name(token));
    });
    write_list("token_logprobs", [&](int32_t /*token*/, const ScoredToken* scored) {
      scored != nullptr ? json.value(finite(scored->logprob)) : json.value(nullptr);
    });
    write_list("tokens", [&](int32_t token, const ScoredToken* /*scored*/) { json.value(token_name(token)); });
    write_list("top_logprobs", [&](int32_t /*token*/, const ScoredToken* scored) {
      scored != nullptr ? json.object([&] { write_top(json, *scored); }) : json.value(nullptr);
    });
  }

  // Parts of characters share a name, which goes to the likeliest.
  void write_top(JsonWriter& json, const ScoredToken& scored) const {
    std::unordered_set<std::string> seen;
    const auto write_once = [&](int32_t token, float logprob) {
      if (const auto [name, fresh] = seen.insert(token_name(token)); fresh) json.field(*name, finite(logprob));
    };
    for (const Candidate& other : likeliest(scored, *format().logprobs)) write_once(other.token, other.logprob);
    write_once(scored.token, scored.logprob);
  }

  std::vector<Prompt> prompts_;
  size_t choices_per_prompt_;
  std::vector<Written> written_;
};

}  // namespace

Job completions(const ApiContext& api, const HttpRequest& http, const Fields& fields) {
  GenerationRequest request = read_generation(api, fields);
  OpenAiFormat format = read_format(api, fields);
  // Clients that were written for chat send false.
  if (fields.get("logprobs") != false) format.logprobs = read_logprob_count(api, fields, "logprobs");
  request.engine.logprobs = format.logprobs;
  request.engine.prompt_logprobs =
      format.echo ? std::max(format.logprobs, format.prompt_logprobs) : format.prompt_logprobs;
  request.output.keep_tokens = format.logprobs || format.token_ids;

  request.prompts = read_prompts(fields, request.engine.choices, api.model.generator.vocab_size());
  request.grammar = read_output_grammar(fields);
  request.max_tokens = read_max_tokens(fields, format.echo || format.prompt_logprobs ? 0 : 1);
  request.default_max_tokens = kDefaultMaxTokens;

  Job job{response_id("cmpl-", http, fields), format.stream, api.inputs.prepare(std::move(request))};
  settle_echoes(format.echo, job.prepared);
  job.writer = std::make_unique<CompletionWriter>(job, std::move(format));
  return job;
}

}  // namespace nibble
