#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/function_ref.h"
#include "server/api/api.h"
#include "server/metrics.h"

namespace nibble {

// The models behind one port, each with what the server keeps for it.
class ModelList {
 public:
  struct Entry {
    Entry(const ServedModel& model, ResponseStore& stored, MetricsPage& page) : api{model, stored} {
      for (const Generator* replica : model.generator.replicas()) metrics.emplace_back(model, *replica, page);
    }

    ApiContext api;
    std::deque<Metrics> metrics;  // for each replica
  };

  // What a name stands for.
  struct Choice {
    Entry* entry = nullptr;
    std::optional<ServedAdapter> adapter;
  };

  explicit ModelList(std::span<const ServedModel> models);

  std::deque<Entry>& entries() { return entries_; }
  MetricsPage& metrics_page() { return page_; }
  // A 404 if there is none of that name.
  Choice named(std::string_view name);
  // The one that a request's `model` names, or else the first for its task. A 400 if it is made for another.
  Choice choose(const Fields& fields, std::optional<ModelTask> task);

  // Any thread may change the adapters. A request that has begun keeps its own.
  std::vector<Choice> adapters() const;
  // A 400 if the name is taken, unless by an adapter that this one `replaces`.
  void add_adapter(Entry& base, const std::string& name, bool replaces, FunctionRef<ServedAdapter()> open);
  // A 404 if there is none of that name.
  void remove_adapter(const std::string& name);

  bool healthy() const;
  // Of an engine, if one has said why it failed.
  std::optional<EngineFailure> failure() const;
  std::string scrape();

 private:
  Entry* base_named(std::string_view name);

  ResponseStore stored_;
  MetricsPage page_;
  std::deque<Entry> entries_;
  mutable std::mutex mutex_;
  std::vector<Choice> adapters_;
};

}  // namespace nibble
