#include "server/model_list.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace nibble {
namespace {

constexpr size_t kMaxAdapters = 4096;
constexpr size_t kMaxNamesShown = 20;

const std::string& adapter_name(const ModelList::Choice& choice) { return choice.adapter->name; }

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
  for (const ServedModel& model : models) {
    Entry& entry = entries_.emplace_back(model, stored_, page_);
    for (const ServedAdapter& adapter : model.adapters) adapters_.push_back({&entry, adapter});
  }
}

ModelList::Entry* ModelList::base_named(std::string_view name) {
  const auto found = std::ranges::find_if(
      entries_, [&](const Entry& entry) { return std::ranges::count(entry.api.options.model_names, name) > 0; });
  return found == entries_.end() ? nullptr : &*found;
}

ModelList::Choice ModelList::named(std::string_view name) {
  if (Entry* base = base_named(name)) return {base};
  const std::scoped_lock lock(mutex_);
  if (const auto found = std::ranges::find(adapters_, name, adapter_name); found != adapters_.end()) return *found;
  std::vector<std::string> names;
  for (const Entry& entry : entries_) names.push_back(entry.api.options.model_names.front());
  for (const Choice& choice : std::span(adapters_).first(std::min(adapters_.size(), kMaxNamesShown))) {
    names.push_back(printable(adapter_name(choice)));
  }
  throw HttpError(
      404,
      fmt::format("The model `{}` does not exist. This server has `{}`.", printable(name), fmt::join(names, "`, `")),
      "model");
}

ModelList::Choice ModelList::choose(const Fields& fields, std::optional<ModelTask> task) {
  const std::string name = fields.text("model").value_or("");
  const auto unfitness = [&](const Entry& entry) {
    return !task || task_of(entry) == task ? 0 : serves(entry, *task) ? 1 : 2;
  };
  Choice choice = name.empty() ? Choice{&*std::ranges::min_element(entries_, {}, unfitness)} : named(name);
  const Entry& entry = *choice.entry;
  if (task && !serves(entry, *task)) {
    refuse("model", "The model `{}` does not serve this route. It {}.",
           printable(entry.api.options.model_names.front()), what_it_does(task_of(entry)));
  }
  return choice;
}

std::vector<ModelList::Choice> ModelList::adapters() const {
  const std::scoped_lock lock(mutex_);
  return adapters_;
}

// Opening may take a download, so the name is checked before it, and again after.
void ModelList::add_adapter(Entry& base, const std::string& name, bool replaces, FunctionRef<ServedAdapter()> open) {
  const auto find_place = [&] {
    if (base_named(name) != nullptr) refuse("lora_name", "`{}` is the name of a base model.", printable(name));
    const auto found = std::ranges::find(adapters_, name, adapter_name);
    if (found != adapters_.end() && !replaces) {
      refuse("lora_name", "The adapter `{}` has already been loaded. Set 'load_inplace' to replace it.",
             printable(name));
    }
    if (found == adapters_.end() && adapters_.size() >= kMaxAdapters) {
      refuse("lora_name", "The server holds {} adapters, which is its limit. Unload one first.", adapters_.size());
    }
    return found;
  };
  std::unique_lock lock(mutex_);
  find_place();
  lock.unlock();
  Choice added{&base, open()};
  lock.lock();
  if (const auto place = find_place(); place != adapters_.end()) {
    *place = std::move(added);
  } else {
    adapters_.push_back(std::move(added));
  }
}

void ModelList::remove_adapter(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (std::erase_if(adapters_, [&](const Choice& choice) { return adapter_name(choice) == name; }) == 0) {
    throw HttpError(404, fmt::format("The adapter `{}` does not exist.", printable(name)), "lora_name");
  }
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
