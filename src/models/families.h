#pragma once

#include "checkpoint/config.h"
#include "models/decoder_spec.h"

namespace nibble {

// From config.json. Throws an Error that names a family or a setting that nibble does not implement.
DecoderSpec describe_decoder(const Config& model);

// Each takes the text model's own part of the config.
DecoderSpec describe_gemma3(const Config& config);
DecoderSpec describe_gemma4(const Config& config);
DecoderSpec describe_gpt_oss(const Config& config);
DecoderSpec describe_laguna(const Config& config);
DecoderSpec describe_llama(const Config& config);
DecoderSpec describe_llama4(const Config& config);
DecoderSpec describe_mistral(const Config& config);
DecoderSpec describe_mixtral(const Config& config);
DecoderSpec describe_phi3(const Config& config);
DecoderSpec describe_qwen2(const Config& config);
DecoderSpec describe_qwen3(const Config& config);
DecoderSpec describe_qwen3_moe(const Config& config);

// `config`, with transformers' defaults for the keys that it leaves out.
Config with_defaults(const Config& config, std::string_view json);

}  // namespace nibble
