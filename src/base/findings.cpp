#include "base/findings.h"

namespace nibble {
namespace {

constexpr size_t kMaxKinds = 100;
constexpr size_t kMaxMessageBytes = 1000;

std::string without_numbers(std::string_view message) {
  std::string kind(message);
  std::erase_if(kind, [](char character) { return character >= '0' && character <= '9'; });
  return kind;
}

}  // namespace

std::string Finding::text() const {
  return count == 1 ? message : fmt::format("{} (and {} like it)", message, count - 1);
}

void FindingList::add(std::string_view message, std::string_view kind) {
  std::string key = without_numbers(kind);
  if (items_.size() >= kMaxKinds && !index_of_kind_.contains(key)) {
    key.clear();
    message = "there is more, of another kind";
  }
  const auto [entry, added] = index_of_kind_.try_emplace(std::move(key), items_.size());
  if (added) {
    items_.push_back({printable(message, kMaxMessageBytes)});
  } else {
    ++items_[entry->second].count;
  }
}

void Findings::throw_problems() const {
  if (ok()) return;
  if (problems.items().size() == 1) throw Error(problems.items().front().text());
  std::string message = fmt::format("the model has {} problems:", problems.items().size());
  for (const Finding& problem : problems.items()) message += "\n  - " + problem.text();
  throw Error(message);
}

}  // namespace nibble
