#include "text/reply/calls/tagged_arguments.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "text/reply/calls/literal_reader.h"
#include "text/reply/calls/tool_schema.h"

namespace nibble {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

struct Key {
  std::string name;
  std::string_view close;  // of its value
};

// Takes a key with the tags around it, up to its value. Any one of GLM's three tags may be missing.
std::optional<Key> take_key(std::string_view& text, const CallTags& tags) {
  if (const auto name = take_named_tag(text, tags.parameter)) return Key{std::string(*name), tags.parameter_close};
  std::string_view rest = text;
  LiteralReader reader(rest);
  const bool opened = reader.take("<arg_key>");
  const std::string_view name = opened ? reader.take_run("<") : reader.take_name();
  const bool closed = reader.take("</arg_key>");
  const bool value_opened = reader.take("<arg_value>");
  if (name.empty() || std::ranges::count(std::array{opened, closed, value_opened}, false) > 1) return std::nullopt;
  text = rest;
  return Key{std::string(name), "</arg_value>"};
}

bool may_follow_value(std::string_view text, const CallTags& tags) {
  return trim_left(text).empty() || at_call_boundary(text, tags) || take_key(text, tags);
}

bool begins_call(std::string_view text, const CallTags& tags, const Json& tools) {
  LiteralReader reader(text);
  if (const auto name = take_named_tag(text, tags.function)) return has_tool(tools, *name);
  return reader.take(tags.open) && has_tool(tools, reader.take_name());
}

// A value may hold any tag, so only what follows a tag tells whether it ends the value.
class ValueReader {
 public:
  ValueReader(const CallTags& tags, const Json& tools, std::string_view function, const Json& arguments, bool lenient)
      : tags_(tags), tools_(tools), function_(function), arguments_(arguments), lenient_(lenient) {}

  std::optional<std::string_view> take(std::string_view& text, const Key& key) const {
    const std::string_view all = text;
    size_t call_end = kNowhere;
    bool seen_close = false;
    bool later_call = false;
    bool later_key = false;  // which the next closing tag belongs to
    for (size_t at = all.find('<'); at != kNowhere && !later_key; at = all.find('<', at + 1)) {
      text = all.substr(at);
      if (LiteralReader reader(text); reader.take(key.close)) {
        if (!may_follow_value(text, tags_)) reader.take(key.close);  // written twice
        if (may_follow_value(text, tags_)) return all.substr(0, at);
        seen_close = true;
      } else if (text.starts_with(tags_.function_close) || text.starts_with(tags_.close)) {
        call_end = std::min(call_end, at);
      } else if (later_call) {
        const std::optional<Key> next = take_key(text, tags_);
        later_key = next && next->close == key.close;
      } else if (call_end != kNowhere) {
        later_call = begins_call(text, tags_, tools_);
      } else if (begins_next_argument(all.substr(0, at), text, key)) {
        return seen_close ? std::nullopt : std::optional(all.substr(0, at));
      }
    }
    if (call_end == kNowhere || seen_close || !(lenient_ || later_key)) return std::nullopt;
    text = all.substr(call_end);
    return all.substr(0, call_end);
  }

 private:
  bool begins_next_argument(std::string_view value, std::string_view rest, const Key& key) const {
    const std::optional<Key> next = take_key(rest, tags_);
    if (!next || next->close != key.close || next->name == key.name || arguments_.contains(next->name)) return false;
    // Where tags have lines of their own, one within a line is text.
    if (value.starts_with('\n')) return value.ends_with('\n');
    return has_parameter(tools_, function_, next->name) || !has_parameters(tools_, function_);
  }

  const CallTags& tags_;
  const Json& tools_;
  std::string_view function_;
  const Json& arguments_;
  bool lenient_;
};

}  // namespace

std::optional<std::string_view> take_named_tag(std::string_view& text, std::string_view word) {
  std::string_view rest = text;
  LiteralReader reader(rest);
  if (!reader.take("<") || !reader.take(word)) return std::nullopt;
  reader.take("name");
  if (!reader.take("=")) return std::nullopt;
  const bool single = !reader.take("\"") && reader.take("'");
  const std::string_view name = reader.take_run(single ? "<>'\n" : "<>\"\n");
  if (rest.starts_with(single ? '\'' : '"')) rest.remove_prefix(1);
  // The end of the line does for a missing '>'.
  if (name.empty() || !(rest.starts_with('\n') || reader.take(">"))) return std::nullopt;
  text = rest;
  return name;
}

bool at_call_boundary(std::string_view text, const CallTags& tags) {
  LiteralReader reader(text);
  if (reader.next_is(tags.function_close) || reader.next_is(tags.close) || reader.next_is(tags.open)) return true;
  return reader.take("<") && reader.take(tags.function) && (text.starts_with('=') || text.starts_with(" name="));
}

std::optional<Json> take_tagged_arguments(std::string_view& text, const CallTags& tags, const Json& tools,
                                          std::string_view name, bool lenient) {
  Json arguments = Json::object();
  while (const std::optional<Key> key = take_key(text, tags)) {
    const std::string_view all = text;
    std::optional<std::string_view> raw = ValueReader(tags, tools, name, arguments, lenient).take(text, *key);
    if (!raw) return std::nullopt;
    if (key->close == tags.parameter_close) {
      // Where the closing tag is missing, the line end that would have followed it is no part of the value.
      const bool closed = all.substr(raw->size()).starts_with(key->close);
      if (tags.padded && raw->starts_with('\n')) raw->remove_prefix(1);
      if ((tags.padded || !closed) && raw->ends_with('\n')) raw->remove_suffix(1);
    }
    arguments[key->name] = typed_value(*raw, tools, name, key->name);
  }
  return std::optional<Json>(std::in_place, std::move(arguments));
}

}  // namespace nibble
