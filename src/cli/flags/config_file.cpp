#include "cli/flags/config_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <set>

#include "base/os/text_file.h"
#include "cli/flags/options.h"

namespace nibble {
namespace {

using Members = std::vector<std::pair<std::string, YAML::Node>>;

class YamlReader {
 public:
  ConfigFile read(const YAML::Node& root) {
    if (!root.IsMap()) fail("it must map flag names to values, as in `port: 8000`");
    ConfigFile file;
    for (const auto& [key, node] : members(root, 0)) {
      if (key != "models") {
        file.settings.push_back(setting_of(key, node));
        continue;
      }
      if (!node.IsSequence() || node.size() == 0 || node.size() > kMaxModels) {
        fail("`models` must be a list of 1 to {} models", kMaxModels);
      }
      for (const YAML::Node& entry : node) file.models.push_back(read_model(entry));
    }
    return file;
  }

 private:
  FileSetting setting_of(const std::string& key, const YAML::Node& node) {
    FileSetting setting{.key = key, .truth = truth_of(node)};
    if (node.IsSequence()) {
      for (const YAML::Node& item : node) setting.values.push_back(text_of(item));
    } else if (!node.IsNull()) {
      setting.values.push_back(text_of(node));
    }
    return setting;
  }

  FileSettings read_model(const YAML::Node& entry) {
    if (entry.IsScalar()) return {setting_of("model", entry)};
    FileSettings settings;
    for (const auto& [key, node] : entry.IsMap() ? members(entry, 1) : Members()) {
      settings.push_back(setting_of(key, node));
    }
    const auto names_model = [](const FileSetting& setting) {
      return setting.key == "model" && !setting.values.empty();
    };
    if (std::ranges::none_of(settings, names_model)) {
      fail("each of `models` must be a folder or a Hub id, or flags among which `model` names one");
    }
    return settings;
  }

  static std::optional<bool> truth_of(const YAML::Node& node) {
    bool truth = false;
    // "y" and "n" are ordinary text to Python's reader.
    if (node.IsScalar() && node.Scalar().size() > 1 && YAML::convert<bool>::decode(node, truth)) return truth;
    return std::nullopt;
  }

  void count(int depth) {
    if (++nodes_ > kMaxConfigFileNodes) fail("it has more than {} values", kMaxConfigFileNodes);
    if (depth > kMaxJsonDepth) fail("it is nested more than {} levels deep", kMaxJsonDepth);
  }

  // A repeated key keeps its last value, and "<<" adds the keys that the map lacks.
  Members members(const YAML::Node& map, int depth) {
    Members own;
    Members merged;
    for (const auto& entry : map) {
      count(depth);
      if (entry.first.Scalar() != "<<") {
        own.emplace_back(entry.first.Scalar(), entry.second);
        continue;
      }
      const auto merge = [&](const YAML::Node& source) {
        std::ranges::copy(members(source, depth + 1), std::back_inserter(merged));
      };
      if (entry.second.IsSequence()) {
        for (const YAML::Node& source : entry.second) merge(source);
      } else {
        merge(entry.second);
      }
    }
    Members unique;
    std::set<std::string> seen;
    const auto keep = [&](const Members::value_type& member) {
      if (seen.insert(member.first).second) unique.push_back(member);
    };
    std::for_each(own.rbegin(), own.rend(), keep);
    std::ranges::for_each(merged, keep);
    return unique;
  }

  std::string text_of(const YAML::Node& node) {
    return node.IsScalar() ? without_digit_marks(node) : to_json_text(to_json(node, 0));
  }

  // To Python's reader, 131_072 is a number.
  static std::string without_digit_marks(const YAML::Node& node) {
    std::string text = node.Scalar();
    const bool number = node.Tag() != "!" && text.find_first_not_of("0123456789_") == std::string::npos;
    if (number && !text.starts_with('_') && !text.starts_with('0')) std::erase(text, '_');
    return text;
  }

  Json to_json(const YAML::Node& node, int depth) {
    count(depth);
    Json value;
    if (node.IsMap()) {
      value = Json::object();
      for (const auto& [key, member] : members(node, depth)) value[key] = to_json(member, depth + 1);
    } else if (node.IsSequence()) {
      value = Json::array();
      for (const YAML::Node& item : node) value.push_back(to_json(item, depth + 1));
    } else if (node.IsScalar()) {
      value = scalar_to_json(node);
    }
    return value;
  }

  static Json scalar_to_json(const YAML::Node& node) {
    if (node.Tag() == "!") return node.Scalar();  // it was quoted
    if (const std::optional<bool> truth = truth_of(node)) return *truth;
    if (int64_t whole = 0; YAML::convert<int64_t>::decode(YAML::Node(without_digit_marks(node)), whole)) return whole;
    if (double number = 0; YAML::convert<double>::decode(node, number)) return number;
    return node.Scalar();
  }

  int nodes_ = 0;
};

}  // namespace

ConfigFile read_config_file(const std::string& path) {
  try {
    std::vector<YAML::Node> documents;
    for (const YAML::Node& document : YAML::LoadAll(read_text_file(path))) {
      if (!document.IsNull()) documents.push_back(document);
    }
    if (documents.size() > 1) fail("it holds {} YAML documents, and must hold one", documents.size());
    return documents.empty() ? ConfigFile() : YamlReader().read(documents.front());
  } catch (const std::runtime_error& error) {
    fail_usage("--config {}: {}", printable(path), printable(error.what()));
  }
}

}  // namespace nibble
