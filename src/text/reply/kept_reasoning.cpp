#include "text/reply/kept_reasoning.h"

#include <fmt/core.h>

#include <utility>

namespace nibble {
namespace {

class KeptReasoning final : public ReplyParser {
 public:
  KeptReasoning(std::unique_ptr<ReplyParser> inner, const ReplyRules& rules)
      : inner_(std::move(inner)),
        syntax_(*rules.markup.reasoning),
        open_(rules.continues && rules.start == ReplyStart::reasoning) {}

  Reply push(std::string_view text) override { return rewrite(inner_->push(text)); }
  Reply finish(bool cut_short) override { return rewrite(inner_->finish(cut_short)); }
  bool in_reasoning() const override { return inner_->in_reasoning(); }

 private:
  Reply rewrite(const Reply& reply) {
    Reply out{.end = reply.end};
    for (const auto& [kind, text] : reply.events) {
      const bool reasons = kind == ReplyEvent::Kind::reasoning;
      set_open(reasons, out);
      out.add(reasons ? ReplyEvent::Kind::content : kind, text);
    }
    if (!in_reasoning()) set_open(false, out);
    return out;
  }

  // With the spacing that templates give it.
  void set_open(bool open, Reply& out) {
    if (std::exchange(open_, open) == open) return;
    out.add_content(open ? fmt::format("{}\n", syntax_.open) : fmt::format("\n{}\n\n", syntax_.close));
  }

  std::unique_ptr<ReplyParser> inner_;
  const ReasoningSyntax& syntax_;
  bool open_;
};

}  // namespace

std::unique_ptr<ReplyParser> keep_reasoning_in_content(std::unique_ptr<ReplyParser> inner, const ReplyRules& rules) {
  return std::make_unique<KeptReasoning>(std::move(inner), rules);
}

}  // namespace nibble
