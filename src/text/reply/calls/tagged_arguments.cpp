#include "text/reply/calls/tagged_arguments.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "text/reply/calls/literal_reader.h"
#include "text/templates/python_text.h"

namespace nibble {
namespace {

struct Key {
  std::string name;
  std::string_view close;  // of its value
};

// Takes a key with the tags around it, up to its value. Any one of GLM's three tags may be missing.
std::optional<Key> take_key(Cursor& in, const CallTags& tags) {
  if (const auto name = take_named_tag(in, tags.parameter)) return Key{std::string(*name), tags.parameter_close};
  const size_t start = in.position();
  const bool opened = in.take("<arg_key>");
  const std::string_view name = opened ? in.take_run("<") : in.take_name();
  const bool closed = !name.empty() && in.take("</arg_key>");
  const bool value_opened = !name.empty() && in.take("<arg_value>");
  if (std::ranges::count(std::array{opened, closed, value_opened}, true) > 1) {
    return Key{std::string(name), "</arg_value>"};
  }
  in.move_to(start);
  return std::nullopt;
}

std::optional<Key> next_key(Cursor& in, const CallTags& tags) {
  const size_t start = in.position();
  std::optional<Key> key = take_key(in, tags);
  in.move_to(start);
  return key;
}

bool may_follow_value(Cursor& in, const CallTags& tags) {
  return in.at_end() || at_call_boundary(in, tags) || next_key(in, tags);
}

bool take_call_start(Cursor& in, const CallTags& tags, const Json& tools) {
  if (const auto name = take_named_tag(in, tags.function)) return has_tool(tools, *name);
  return in.take(tags.open) && has_tool(tools, in.take_name());
}

}  // namespace

std::optional<std::string_view> take_named_tag(Cursor& in, std::string_view word) {
  const size_t start = in.position();
  if (in.take("<") && in.take(word) && (in.take("=") || (in.take("name") && in.take("=")))) {
    const bool single = !in.take("\"") && in.take("'");
    const std::string_view name = in.take_run(single ? "<>'\n" : "<>\"\n");
    if (in.starts_with(single ? "'" : "\"")) in.take_bytes(1);
    // The end of the line does for a missing '>'.
    if (!name.empty() && (in.starts_with("\n") || in.take(">"))) return name;
  }
  in.move_to(start);
  return std::nullopt;
}

bool at_call_boundary(Cursor& in, const CallTags& tags) {
  if (in.next_is(tags.function_close) || in.next_is(tags.close) || in.next_is(tags.open)) return true;
  const size_t start = in.position();
  const bool opens = in.take("<") && in.take(tags.function) && (in.starts_with("=") || in.starts_with(" name="));
  in.move_to(start);
  return opens;
}

Reading TaggedArguments::step(Cursor& in, std::string& json) {
  if (!value_) return read_key(in, json);
  const std::string_view run = in.take_available("<");
  if (!run.empty()) return extend_value(in, run, json);
  if (in.starts_with("<")) return read_tag(in, json);
  return Reading::failed;
}

Reading TaggedArguments::read_key(Cursor& in, std::string& json) {
  const std::optional<Key> key = take_key(in, tags_);
  if (in.starved()) return Reading::unfinished;
  if (!key) return Reading::done;
  json.append(keys_.empty() ? "" : ", ").append(python_dumps(key->name)).append(": ");
  keys_.insert(key->name);
  value_ = Value{key->close, ParameterType(tools_, function_, key->name)};
  return Reading::unfinished;
}

// A value may hold any tag, so only what follows a tag tells whether it ends the value.
Reading TaggedArguments::read_tag(Cursor& in, std::string& json) {
  if (take_end_of_value(in)) return end_value(in, /*closed=*/true, json);
  if (in.starts_with(tags_.function_close) || in.starts_with(tags_.close)) return read_from_call_end(in, json);
  if (at_next_argument(in)) return value_->holds_close ? Reading::failed : end_value(in, /*closed=*/false, json);
  if (in.starts_with(value_->close) && !in.starved()) value_->holds_close = true;
  return extend_value(in, in.take_bytes(1), json);
}

// The call ends here if the value's closing tag never comes, or only after a key of a later call.
Reading TaggedArguments::read_from_call_end(Cursor& in, std::string& json) {
  const size_t call_end = in.position();
  bool holds_close = value_->holds_close;
  bool later_call = false;
  bool later_key = false;
  for (in.take_bytes(1); !later_key && in.skip_to("<"); in.take_bytes(1)) {
    const size_t tag = in.position();
    const std::string_view passed = in.since(call_end);
    if (take_end_of_value(in)) {
      extend_value(in, passed, json);
      return end_value(in, /*closed=*/true, json);
    }
    holds_close = holds_close || in.starts_with(value_->close);
    if (later_call) {
      const std::optional<Key> key = take_key(in, tags_);
      later_key = key && key->close == value_->close;
    } else {
      later_call = take_call_start(in, tags_, tools_);
    }
    in.move_to(tag);
  }
  if (!later_key) in.take_available("");
  const bool is_missing = later_key || (in.at_models_end() && has_tool(tools_, function_));
  in.move_to(call_end);
  return is_missing && !holds_close ? end_value(in, /*closed=*/false, json) : Reading::failed;
}

bool TaggedArguments::take_end_of_value(Cursor& in) const {
  const size_t start = in.position();
  for (int written = 0; written < 2 && in.take(value_->close); ++written) {
    if (may_follow_value(in, tags_)) return true;
  }
  in.move_to(start);
  return false;
}

bool TaggedArguments::at_next_argument(Cursor& in) const {
  const std::optional<Key> next = next_key(in, tags_);
  if (!next || next->close != value_->close || keys_.contains(next->name)) return false;
  // Where tags have lines of their own, one within a line is text.
  if (value_->text.starts_with('\n')) return value_->text.ends_with('\n');
  return has_parameter(tools_, function_, next->name) || !has_parameters(tools_, function_);
}

std::string_view TaggedArguments::unpadded(bool drop_line_end) const {
  std::string_view text = value_->text;
  if (value_->close != tags_.parameter_close) return text;
  if (tags_.padded && text.starts_with('\n')) text.remove_prefix(1);
  if (drop_line_end && text.ends_with('\n')) text.remove_suffix(1);
  return text;
}

void TaggedArguments::write_string(std::string_view text, std::string& json) {
  json.append(value_->written == 0 ? "\"" : "").append(json_escaped(text.substr(value_->written)));
  value_->written = text.size();
}

Reading TaggedArguments::extend_value(const Cursor& in, std::string_view text, std::string& json) {
  if (in.starved()) return Reading::unfinished;
  value_->text += text;
  if (value_->type.is_string(value_->text)) write_string(unpadded(/*drop_line_end=*/true), json);
  return Reading::unfinished;
}

Reading TaggedArguments::end_value(const Cursor& in, bool closed, std::string& json) {
  if (in.starved()) return Reading::unfinished;
  // Where the closing tag is missing, the line end that would have followed it is no part of the value.
  const std::string_view text = unpadded(tags_.padded || !closed);
  if (value_->written > 0) {
    write_string(text, json);
    json += '"';
  } else {
    json += python_dumps(value_->type.read(text));
  }
  value_.reset();
  return Reading::unfinished;
}

}  // namespace nibble
