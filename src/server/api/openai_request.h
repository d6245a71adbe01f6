#pragma once

#include <optional>

#include "server/api/api.h"
#include "server/api/openai_response.h"

// The fields that chat and completions share: OpenAI's, with vLLM's extensions.
namespace nibble {

// All that shapes the output, but for its length, its grammar and its log-probabilities.
GenerationRequest read_generation(const ApiContext& api, const Fields& fields);
OpenAiFormat read_format(const ApiContext& api, const Fields& fields);

std::optional<int> read_logprob_count(const ApiContext& api, const Fields& fields, const char* name);

// From response_format or structured_outputs.
std::optional<Grammar> read_output_grammar(const Fields& fields);

// The messages, the tools, and all else that the template sees.
void read_conversation(const ApiContext& api, const Fields& fields, GenerationRequest& request);

}  // namespace nibble
