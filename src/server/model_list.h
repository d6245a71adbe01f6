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
    Entry(const ServedModel& model, ResponseStore& stored, MetricsPage& page)
        : api{model, stored}, metrics(model, page) {}

    ApiContext api;
    Metrics metrics;
  };

  explicit ModelList(std::span<const ServedModel> models);

  std::deque<Entry>& entries() { return entries_; }
  MetricsPage& metrics_page() { return page_; }
  // A 404 if there is none of that name.
  Entry& named(std::string_view name);
  // The one that a request's `model` names, or else the first for its task. A 400 if it is made for another.
  Entry& choose(const Fields& fields, std::optional<ModelTask> task);

  bool healthy() const;
  std::string scrape();

 private:
  ResponseStore stored_;
  MetricsPage page_;
  std::deque<Entry> entries_;
};

}  // namespace nibble
