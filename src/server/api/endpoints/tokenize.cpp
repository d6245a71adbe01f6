#include <algorithm>

#include "server/api/request/openai_request.h"
#include "server/api/routes.h"

namespace nibble {

void tokenize(const ApiContext& api, const Fields& fields, JsonWriter& response) {
  GenerationRequest request;
  if (fields.has("messages")) {
    read_conversation(api, fields, request);
  } else if (fields.has("prompt")) {
    request.prompts = {{.text = fields.text("prompt")}};
  } else {
    refuse("prompt", "give 'prompt' or 'messages'");
  }
  request.add_special_tokens = fields.flag("add_special_tokens");
  const std::vector<int32_t> tokens = api.inputs.tokenize(std::move(request));
  const bool spelled = fields.flag("return_token_strs", false);
  response.object([&] {
    response.field("count", tokens.size());
    response.field("max_model_len", api.model.generator.max_context());
    response.field("tokens", tokens);
    if (!spelled) return response.field("token_strs", nullptr);
    response.key("token_strs").list([&] {
      for (const int32_t token : tokens) response.value(api.model.text.tokenizer().spelling(token));
    });
  });
}

void detokenize(const ApiContext& api, const Fields& fields, JsonWriter& response) {
  if (!fields.has("tokens")) fields.refuse_value("tokens", "a list of token ids");
  const Tokenizer& tokenizer = api.model.text.tokenizer();
  const int vocab_size = std::max(tokenizer.size(), api.model.generator.vocab_size());
  response.object([&] { response.field("prompt", tokenizer.decode(fields.tokens("tokens", vocab_size))); });
}

}  // namespace nibble
