// Arbitrary text as a model's reply, in the markup that its first character picks, counting from '0'. However it is
// cut, the pieces add up to the same reply.
#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <random>

#include "base/strings.h"
#include "base/utf8.h"
#include "property.h"
#include "text/reply/reply_parser.h"

namespace nibble {
namespace {

using Kind = ReplyEvent::Kind;

const auto kTools = std::make_shared<const Json>(Json::parse(R"([{"function": {"name": "g"}}, {"function": {"name": "f",
  "parameters": {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}, "list": {"type": "array"}}}}}])"));

const std::array<Markup, 18> kMarkups = {{{&kThinkTags, &kHermesCalls},
                                          {&kImpliedThinkTags, &kKeyValueCalls},
                                          {&kThinkTags, &kParameterCalls},
                                          {&kThoughtChannel, &kBracedCalls},
                                          {nullptr, &kBareCalls},
                                          {&kThinkBrackets, &kPrefixedCalls},
                                          {&kImpliedThinkTags, &kSeparatedCalls},
                                          {nullptr, &kFunctoolsCalls},
                                          {.harmony = true},
                                          {&kThinkTags, &kSectionCalls},
                                          {&kSeedThinkTags, &kSeedCalls},
                                          {&kImpliedThinkTags, &kInvokeCalls},
                                          {.calls = &kAtemCalls, .addressed = true},
                                          {&kThinkThenResponse, &kListedCalls},
                                          {&kThoughtPhrases, &kListedCalls},
                                          {&kThinkTags, &kEnclosedListCalls},
                                          {&kThinkTags, &kPythonLineCalls},
                                          {nullptr, &kNamedTurnCalls}}};

// Mostly the usual ones.
ReplyRules draw_rules(const Markup& markup, std::minstd_rand& random) {
  ReplyRules rules{.markup = markup, .function = "f"};
  if (random() % 4 == 0) rules.start = markup.reasoning != nullptr ? ReplyStart::reasoning : ReplyStart::content;
  if (random() % 8 == 0) rules.start = ReplyStart::content;
  rules.continues = rules.start != ReplyStart::undecided && random() % 4 == 0;
  if (random() % 8 == 0) {
    rules.form = std::array{ReplyForm::verbatim, ReplyForm::call_list, ReplyForm::arguments}[random() % 3];
  }
  if (random() % 8 != 0) rules.tools = kTools;
  return rules;
}

Reply parse(const ReplyRules& rules, std::string_view text, bool cut_short, const std::function<size_t()>& next_size) {
  const auto parser = make_reply_parser(rules);
  Reply reply;
  std::string bytes;
  while (!text.empty()) {
    const std::string_view piece = text.substr(0, next_size());
    text.remove_prefix(piece.size());
    const Reply part = parser->push(take_whole_characters(bytes.append(piece)));
    for (const ReplyEvent& event : part.events) require(to_valid_utf8(event.text) == event.text, "a piece is UTF-8");
    reply += part;
  }
  return reply += parser->finish(cut_short);
}

// Whether `text` is what remains of `whole` when some of it is left out. Line breaks join messages.
bool is_taken_from(std::string_view text, std::string_view whole) {
  return std::ranges::all_of(text, [&](char next) {
    if (next == '\n') return true;
    const size_t at = whole.find(next);
    whole.remove_prefix(at + 1);
    return at != std::string_view::npos;
  });
}

void check(const ReplyRules& rules, const std::string& text, std::minstd_rand& random) {
  const bool cut_short = random() % 4 == 0;
  const size_t longest = 1 + random() % 16;
  const Reply whole = parse(rules, text, cut_short, [&] { return text.size(); });
  require(parse(rules, text, cut_short, [&] { return 1 + random() % longest; }) == whole, "the cuts change nothing");

  std::string prose;
  for (const ReplyEvent& event : whole.events) {
    if (event.kind == Kind::reasoning || event.kind == Kind::content) prose += event.text;
  }
  require(is_taken_from(prose, text), "no text is invented, repeated or moved");
  if (rules.form != ReplyForm::free && rules.form != ReplyForm::verbatim) return;
  const std::vector<ToolCall> calls = whole.calls();
  require(!whole.end || whole.events.back().kind == Kind::arguments, "a reply breaks off only within a call");
  for (const ToolCall& call : calls) {
    require(rules.tools != nullptr, "without tools there is no call");
    const bool broke_off = whole.end && &call == &calls.back();
    require(Json::parse(call.arguments, nullptr, false).is_object() != broke_off,
            "arguments are a JSON object, unless the reply broke off in them");
  }
  const bool has_words_of_markup = contains(text, "thought") || contains(text, "Here") || contains(text, "to=");
  if (text.find_first_of("<[{(") == std::string::npos && !has_words_of_markup) {
    require(whole.calls().empty() && trim(prose) == trim(text), "text without brackets stays as it is");
  }
}

}  // namespace
}  // namespace nibble

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace nibble;
  if (size == 0) return 0;
  const Markup& markup = kMarkups.at(static_cast<uint8_t>(data[0] - '0') % kMarkups.size());
  const std::string text = to_valid_utf8({reinterpret_cast<const char*>(data) + 1, size - 1});
  std::minstd_rand random(std::hash<std::string>()(text));
  check(draw_rules(markup, random), text, random);
  return 0;
}
