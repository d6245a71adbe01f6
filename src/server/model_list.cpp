#include "server/model_list.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace nibble {
namespace {

ModelTask task_of(const ModelList::Entry& entry) { return entry.api.model.task.kind; }

// Embeddings score a pair by their cosine.
bool serves(const ModelList::Entry& entry, ModelTask task) {
  return task_of(entry) == task || (task == ModelTask::score && task_of(entry) == ModelTask::embed);
}

std::string_view what_it_does(ModelTask task) {
  if (task == ModelTask::embed) return "makes embeddings, at /v1/embeddings, and scores by them, at /rerank and /score";
  if (task == ModelTask::score) return "is a reranker, at /rerank and /score";
  return "generates text. For embeddings or scores, serve it with --convert embed or --convert classify";
}

}  // namespace

ModelList::ModelList(std::span<const ServedModel> models) {
  for (const ServedModel& model : models) entries_.emplace_back(model, stored_, page_);
}

ModelList::Entry& ModelList::named(std::string_view name) {
  std::vector<std::string_view> names;
  for (Entry& entry : entries_) {
    if (std::ranges::count(entry.api.options.model_names, name) > 0) return entry;
    names.push_back(entry.api.options.model_names.front());
  }
  throw HttpError(
      404,
      fmt::format("The model `{}` does not exist. This server has `{}`.", printable(name), fmt::join(names, "`, `")),
      "model");
}

ModelList::Entry& ModelList::choose(const Fields& fields, std::optional<ModelTask> task) {
  const std::string name = fields.text("model").value_or("");
  const auto unfitness = [&](const Entry& entry) {
    return !task || task_of(entry) == task ? 0 : serves(entry, *task) ? 1 : 2;
  };
  Entry& entry = name.empty() ? *std::ranges::min_element(entries_, {}, unfitness) : named(name);
  if (task && !serves(entry, *task)) {
    refuse("model", "The model `{}` does not serve this route. It {}.",
           printable(entry.api.options.model_names.front()), what_it_does(task_of(entry)));
  }
  return entry;
}

bool ModelList::healthy() const {
  return std::ranges::all_of(entries_, [](const Entry& entry) { return entry.api.model.generator.healthy(); });
}

std::optional<EngineFailure> ModelList::failure() const {
  for (const Entry& entry : entries_) {
    if (std::optional<EngineFailure> failure = entry.api.model.generator.failure()) return failure;
  }
  return std::nullopt;
}

std::string ModelList::scrape() {
  for (Entry& entry : entries_) std::ranges::for_each(entry.metrics, &Metrics::refresh);
  return page_.text();
}

}  // namespace nibble
