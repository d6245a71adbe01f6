#pragma once

#include <optional>

#include "server/api/api.h"
#include "server/api/response/openai_response.h"

// The fields that chat and completions share: OpenAI's, with vLLM's extensions.
namespace nibble {

// Present, and not an empty string, list or object.
bool is_given(const Fields& fields, const char* name);

// The priority and the cache's salt.
void read_scheduling(const Fields& fields, Request& request);
bool truncates_right(const Fields& fields, bool by_default);

// Whether tools come in the older form, `functions`, whose reply has a function_call.
bool uses_functions(const Fields& fields);

// All that shapes the output, but for max_tokens, its grammar and its log-probabilities.
GenerationRequest read_generation(const ApiContext& api, const Fields& fields);
std::optional<int> read_max_tokens(const Fields& fields, int least);
OpenAiFormat read_format(const ApiContext& api, const Fields& fields);

std::optional<int> read_logprob_count(const ApiContext& api, const Fields& fields, const char* name);

// The messages, the tools, and all else that the template sees.
void read_conversation(const ApiContext& api, const Fields& fields, GenerationRequest& request);

// Both of those, with the choice of a tool and the grammar.
GenerationRequest read_chat(const ApiContext& api, const Fields& fields);

}  // namespace nibble
