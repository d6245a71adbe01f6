#include "formats/readers/compressed_tensors/target_lists.h"

#include <map>

namespace nibble {

TargetLists::TargetLists(const std::vector<Config>& lists) {
  std::map<std::string, int> expressions;  // the alphabetically first wins
  for (int index = 0; index < std::ssize(lists); ++index) {
    for (const Config& item : lists[index].items()) {
      std::string target = item.text();
      if (target.starts_with("re:")) {
        expressions[target.substr(3)] = index;
      } else if (target == "Linear") {
        linear_ = index;
      } else if (target == "Embedding") {
        embedding_ = index;
      } else {
        rules_.add_name(std::move(target), index);
      }
    }
  }
  for (const auto& [expression, index] : expressions) rules_.add_regex(expression, index);
}

std::optional<int> TargetLists::find(const std::string& name, ModuleClass kind) const {
  if (const std::optional<int> index = rules_.find(name)) return index;
  if (kind == ModuleClass::bare_router) return std::nullopt;
  return kind == ModuleClass::linear ? linear_ : embedding_;
}

}  // namespace nibble
