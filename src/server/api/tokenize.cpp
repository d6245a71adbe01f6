#include <algorithm>

#include "server/api/openai_request.h"
#include "server/api/routes.h"

namespace nibble {

Json tokenize(const ApiContext& api, const Fields& fields) {
  api.check_model_name(fields);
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
  Json response = {{"count", tokens.size()},
                   {"max_model_len", api.model.generator.max_context()},
                   {"tokens", nullptr},
                   {"token_strs", nullptr}};
  response["tokens"] = tokens;
  if (fields.flag("return_token_strs", false)) {
    Json& spellings = response["token_strs"] = Json::array();
    for (const int32_t token : tokens) spellings.push_back(api.model.text.tokenizer().spelling(token));
  }
  return response;
}

Json detokenize(const ApiContext& api, const Fields& fields) {
  api.check_model_name(fields);
  if (!fields.has("tokens")) fields.refuse_value("tokens", "a list of token ids");
  const Tokenizer& tokenizer = api.model.text.tokenizer();
  const int vocab_size = std::max(tokenizer.size(), api.model.generator.vocab_size());
  return {{"prompt", tokenizer.decode(fields.tokens("tokens", vocab_size))}};
}

}  // namespace nibble
