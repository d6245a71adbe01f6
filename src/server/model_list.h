#pragma once

#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>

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

  explicit ModelList(std::span<const ServedModel> models);

  std::deque<Entry>& entries() { return entries_; }
  MetricsPage& metrics_page() { return page_; }
  // A 404 if there is none of that name.
  Entry& named(std::string_view name);
  // The one that a request's `model` names, or else the first for its task. A 400 if it is made for another.
  Entry& choose(const Fields& fields, std::optional<ModelTask> task);

  bool healthy() const;
  // Of an engine, if one has said why it failed.
  std::optional<EngineFailure> failure() const;
  std::string scrape();

 private:
  ResponseStore stored_;
  MetricsPage page_;
  std::deque<Entry> entries_;
};

}  // namespace nibble
