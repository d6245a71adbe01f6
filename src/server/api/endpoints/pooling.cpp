#include "text/pooling.h"

#include <openssl/evp.h>

#include <algorithm>
#include <numeric>

#include "server/api/request/openai_request.h"
#include "server/api/routes.h"

// /v1/embeddings, /score and /rerank, in vLLM's shapes.
namespace nibble {
namespace {

constexpr size_t kMaxInputs = 4096;

using Rows = std::vector<std::vector<float>>;

// Each route gives the members that hold its results.
class PoolingWriter final : public ResponseWriter {
 public:
  using Results = std::function<void(JsonWriter& json, Rows& rows)>;

  PoolingWriter(std::string model_name, const Job& job, Results results)
      : id_(job.id),
        model_name_(std::move(model_name)),
        results_(std::move(results)),
        rows_(job.prepared.requests.size()) {}

  void keep_pooled(size_t prompt, std::span<const float> row) override { rows_[prompt].assign(row.begin(), row.end()); }

  std::string whole(std::span<const ChoiceOutput> /*choices*/, const Usage& usage) override {
    JsonWriter json;
    json.object([&] {
      json.field("id", id_);
      json.field("object", "list");
      json.field("created", created_);
      json.field("model", model_name_);
      results_(json, rows_);
      json.key("usage").object([&] {
        json.field("prompt_tokens", usage.prompt_tokens);
        json.field("total_tokens", usage.prompt_tokens);
        json.field("completion_tokens", 0);
      });
    });
    return json.take();
  }

  // It is never streamed.
  std::string events(size_t /*choice*/, const ChoiceOutput& /*output*/, const Usage& /*usage*/) override { return ""; }
  std::string last_events(const Usage& /*usage*/) override { return ""; }
  std::string error_events(const HttpError& /*error*/) override { return ""; }

 private:
  std::string id_;
  std::string model_name_;
  Results results_;
  Rows rows_;
  std::time_t created_ = std::time(nullptr);
};

PoolingInputs start_inputs(const ApiContext& api, const Fields& fields, const char* field) {
  PoolingOptions options{.truncate_to = fields.integer("truncate_prompt_tokens", -1),
                         .truncate_left = !truncates_right(fields, true),
                         .add_special_tokens = fields.flag("add_special_tokens", true),
                         .instruction = fields.text("instruction").value_or(""),
                         .field = field};
  if (fields.has("chat_template_kwargs")) options.template_variables = fields.object("chat_template_kwargs");
  read_scheduling(fields, options.engine);
  return {api.model.text, api.model.generator, api.model.task, std::move(options)};
}

Job make_job(const ApiContext& api, const Fields& fields, std::string id, PoolingInputs& inputs,
             PoolingWriter::Results results) {
  Job job{.id = std::move(id), .prepared = inputs.take()};
  job.writer = std::make_unique<PoolingWriter>(model_name_in_reply(api, fields), job, std::move(results));
  return job;
}

void check_count(const char* field, size_t count) {
  if (count == 0 || count > kMaxInputs) {
    refuse(field, "'{}' has {} inputs, but must have from 1 to {}", field, count, kMaxInputs);
  }
}

void read_embedding_inputs(const ApiContext& api, const Fields& fields, PoolingInputs& inputs) {
  if (fields.has("messages")) {
    GenerationRequest request{.add_special_tokens = fields.flag("add_special_tokens")};
    read_conversation(api, fields, request);
    request.conversation->add_generation_prompt = fields.flag("add_generation_prompt", false);
    return inputs.add_tokens(api.inputs.tokenize(std::move(request)));
  }
  const auto add = [&](const Json& one) {
    if (one.is_string()) return inputs.add_text(one.get_ref<const std::string&>());
    if (!one.is_array()) fields.refuse_value("input", "a string, a list of token ids, or a list of either");
    inputs.add_tokens(read_tokens(one, "input", api.model.generator.vocab_size()));
  };
  const Json& given = fields.get("input");
  if (!given.is_array() || (!given.empty() && given.front().is_number())) return add(given);
  check_count("input", given.size());
  std::for_each(given.begin(), given.end(), add);
}

bool wants_base64(const Fields& fields) {
  if (fields.text("embed_dtype").value_or("float32") != "float32") {
    refuse("embed_dtype", "'embed_dtype' must be float32");
  }
  if (fields.text("endianness") == "big") refuse("endianness", "'endianness' must be little or native");
  const std::string format = fields.text("encoding_format").value_or("float");
  if (format != "float" && format != "base64") refuse("encoding_format", "'encoding_format' must be float or base64");
  return format == "base64";
}

void write_embedding(JsonWriter& json, std::span<const float> row, bool base64) {
  if (!base64) {
    return json.list([&] {
      for (const float value : row) json.value(value);
    });
  }
  std::string text((row.size_bytes() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()), reinterpret_cast<const unsigned char*>(row.data()),
                  static_cast<int>(row.size_bytes()));
  json.value(text);
}

// One stands for a list of one. Cohere's clients may put a text in an object.
std::vector<std::string> read_texts(const Fields& fields, const char* name) {
  const Json& given = fields.get(name);
  std::vector<std::string> texts;
  const auto add = [&](const Json& one) {
    const Json& text = one.contains("text") ? one["text"] : one;
    if (!text.is_string()) fields.refuse_value(name, "a string or a list of strings");
    texts.push_back(text.get<std::string>());
  };
  if (!given.is_array()) add(given);
  if (given.is_array()) {
    check_count(name, given.size());
    std::for_each(given.begin(), given.end(), add);
  }
  return texts;
}

using Scorer = std::function<std::vector<double>(Rows& rows)>;

// Pairs one query with every document, or each with its own. The scorer gives a score for each document.
Scorer add_pairs(const ApiContext& api, const Fields& fields, std::vector<std::string> queries,
                 std::span<const std::string> documents, PoolingInputs& inputs) {
  const TaskRules& task = api.model.task;
  const int document_tokens = fields.integer("max_tokens_per_doc", 0).value_or(0);
  for (std::string& query : queries) {
    query = inputs.shortened(query, fields.integer("max_tokens_per_query", 0).value_or(0));
  }
  if (task.kind == ModelTask::score) {
    for (size_t i = 0; i < documents.size(); ++i) {
      inputs.add_pair(queries[i % queries.size()], inputs.shortened(documents[i], document_tokens));
    }
    return [sigmoid = task.activation && fields.flag("use_activation", true)](const Rows& rows) {
      std::vector<double> scores(rows.size());
      std::ranges::transform(rows, scores.begin(), [&](const auto& row) { return score_of(row, sigmoid); });
      return scores;
    };
  }
  for (const std::string& query : queries) inputs.add_text(query);
  for (const std::string& document : documents) inputs.add_text(inputs.shortened(document, document_tokens));
  return [count = queries.size(), dimensions = task.dimensions](Rows& rows) {
    for (std::vector<float>& row : rows) finish_embedding(row, dimensions, false);
    std::vector<double> scores(rows.size() - count);
    for (size_t i = 0; i < scores.size(); ++i) scores[i] = cosine(rows[i % count], rows[count + i]);
    return scores;
  };
}

// The first that the request has, or else the first.
const char* spelling_in(const Fields& fields, std::initializer_list<const char*> names) {
  const auto* found = std::ranges::find_if(names, [&](const char* name) { return fields.has(name); });
  return found == names.end() ? *names.begin() : *found;
}

}  // namespace

Job embeddings(const ApiContext& api, const HttpRequest& http, const Fields& fields) {
  const TaskRules& task = api.model.task;
  const bool base64 = wants_base64(fields);
  const int dimensions = fields.integer("dimensions", 1, task.width).value_or(task.dimensions);
  const bool normalize = fields.flag(spelling_in(fields, {"use_activation", "normalize"}), task.activation);
  PoolingInputs inputs = start_inputs(api, fields, "input");
  read_embedding_inputs(api, fields, inputs);
  return make_job(api, fields, response_id("embd-", http, fields), inputs, [=](JsonWriter& json, Rows& rows) {
    json.key("data").list([&] {
      for (size_t index = 0; index < rows.size(); ++index) {
        finish_embedding(rows[index], dimensions, normalize);
        json.object([&] {
          json.field("index", index);
          json.field("object", "embedding");
          write_embedding(json.key("embedding"), rows[index], base64);
        });
      }
    });
  });
}

Job score(const ApiContext& api, const HttpRequest& http, const Fields& fields) {
  const char* first = spelling_in(fields, {"queries", "text_1", "data_1"});
  const char* second = spelling_in(fields, {"documents", "text_2", "data_2", "items"});
  std::vector<std::string> queries = read_texts(fields, first);
  const std::vector<std::string> documents = read_texts(fields, second);
  if (queries.size() != 1 && queries.size() != documents.size()) {
    refuse(first, "'{}' has {} texts, but must have one, or as many as the {} in '{}'", first, queries.size(),
           documents.size(), second);
  }
  PoolingInputs inputs = start_inputs(api, fields, second);
  const Scorer scorer = add_pairs(api, fields, std::move(queries), documents, inputs);
  return make_job(api, fields, response_id("score-", http, fields), inputs, [scorer](JsonWriter& json, Rows& rows) {
    json.key("data").list([&] {
      for (size_t index = 0; const double value : scorer(rows)) {
        json.object([&] {
          json.field("index", index++);
          json.field("object", "score");
          json.field("score", value);
        });
      }
    });
  });
}

Job rerank(const ApiContext& api, const HttpRequest& http, const Fields& fields) {
  const std::optional<std::string> query = fields.text("query");
  if (!query) fields.refuse_value("query", "a string");
  std::vector<std::string> documents = read_texts(fields, "documents");
  const size_t top_n = fields.integer("top_n", 0).value_or(0);
  PoolingInputs inputs = start_inputs(api, fields, "documents");
  const Scorer scorer = add_pairs(api, fields, {*query}, documents, inputs);
  if (!fields.flag("return_documents", true)) documents.clear();
  auto write = [scorer, top_n, documents = std::move(documents)](JsonWriter& json, Rows& rows) {
    const std::vector<double> scores = scorer(rows);
    std::vector<size_t> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return scores[index]; });
    if (top_n != 0 && top_n < order.size()) order.resize(top_n);
    json.key("results").list([&] {
      for (const size_t index : order) {
        json.object([&] {
          json.field("index", index);
          if (!documents.empty()) json.key("document").object([&] { json.field("text", documents[index]); });
          json.field("relevance_score", scores[index]);
        });
      }
    });
  };
  return make_job(api, fields, response_id("rerank-", http, fields), inputs, std::move(write));
}

}  // namespace nibble
