#include "server/api/api.h"

#include <openssl/rand.h>

#include <algorithm>

#include "base/utf8.h"

namespace nibble {

std::string model_name_in_reply(const ApiContext& api, const Fields& fields) {
  const std::vector<std::string>& names = api.options.model_names;
  const std::string asked = fields.text("model").value_or("");
  return asked.empty() || std::ranges::count(names, asked) != 0 ? names.front() : asked;
}

std::string random_id(size_t length) {
  constexpr std::string_view kAlphabet = "0123456789abcdefghijklmnopqrstuvwxyz";
  std::string id(length, ' ');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(id.data()), static_cast<int>(length)) != 1) {
    throw HttpError(500, "the system gives no random numbers");
  }
  for (char& c : id) c = kAlphabet[static_cast<unsigned char>(c) % kAlphabet.size()];
  return id;
}

std::string typed_event(const Json& object) {
  return fmt::format("event: {}\ndata: {}\n\n", object.at("type").get_ref<const std::string&>(), to_json_text(object));
}

std::string response_id(std::string_view prefix, const HttpRequest& http, const Fields& fields) {
  const std::string field = fields.text("request_id").value_or("");
  const bool by_field = !field.empty() && http.header("x-request-id").empty();
  return std::string(prefix) + to_valid_utf8(by_field ? field.substr(0, kMaxRequestIdBytes) : http.id);
}

std::string tool_call_id(std::string_view prefix, const ReplyRules& rules, std::string_view name, size_t index) {
  const CallIds ids = rules.markup.calls != nullptr ? rules.markup.calls->ids : CallIds::any;
  if (ids == CallIds::numbered) return numbered_call_id(name, rules.earlier_calls + index);
  return ids == CallIds::nine_characters ? random_id(9) : std::string(prefix) + random_id(16);
}

}  // namespace nibble
