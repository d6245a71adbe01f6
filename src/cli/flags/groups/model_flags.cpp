#include "base/strings.h"
#include "cli/flags/groups/groups.h"

namespace nibble {

void add_cache_folder_flag(Flags& flags, ModelLocation& location) {
  flags.value("--download-dir", "DIR", "In place of the Hugging Face cache",
              [&](const std::string& text) { location.cache_folder = text; });
}

void add_hub_flags(Flags& flags, ModelLocation& location) {
  flags.text("--revision", "REF", "A branch, tag or commit on the Hub (main)", location.revision);
  add_cache_folder_flag(flags, location);
  flags.list("--hf-token", Arity::optional, "TOKEN", "In place of HF_TOKEN", [&](const Flags::Values& values) {
    // Alone, it asks for the stored token, which is the default.
    if (!values.empty() && lower_case(values.back()) != "true") location.token = values.back();
  });
}

void add_source_flags(Flags& flags, ModelOptions& model) {
  flags.group("Model");
  // The parser itself acts on these two.
  flags.value("--model", "", "", [](const std::string&) {});
  flags.value("--config", "FILE", "Flags in YAML; the command line beats them", [](const std::string&) {});
  add_hub_flags(flags, model.location);
  flags.json("--hf-overrides", "Laid over config.json", model.plan.overrides);
  flags.value(
      "--load-format", "auto|dummy", "dummy fills the real plan with random weights", [&](const std::string& text) {
        require_one_of("--load-format", text,
                       {"auto", "dummy", "safetensors", "hf", "fastsafetensors", "runai_streamer", "bitsandbytes"});
        model.plan.random_weights = text == "dummy";
      });
  flags.value("--quantization", "fp8|int8|int4", "Quantize a 16-bit model at load. A quantized one needs no flag",
              [&](const std::string& text) {
                model.plan.must_be_quantized = text != "None" && text != "none";
                model.plan.quantize = parse_codes(text);
              });
  flags.value("--quantize-rest", "fp8|int8|int4", "Likewise for what a quantized model left in 16 bits, and its head",
              [&](const std::string& text) {
                require_one_of("--quantize-rest", text, {"fp8", "int8", "int4"});
                model.plan.quantize_rest = parse_codes(text);
              });
  flags.enables("--enable-w8a8", "Use 8-bit tensor cores where the checkpoint has 8-bit activations (on)",
                model.plan.w8a8);
  flags.enables("--language-model-only", "Load no vision tower", model.language_model_only);
}

void add_task_flags(Flags& flags, TaskOptions& task) {
  flags.group("Embedding and reranking");
  const auto take_task = [&task](std::string_view name) {
    if (name == "generate") task.pools = false;
    if (name.starts_with("embed")) task.wanted = ModelTask::embed;
    if (name == "classify" || name == "score") task.wanted = ModelTask::score;
  };
  flags.value("--runner", "auto|generate|pooling", "pooling gives embeddings or scores; auto follows the checkpoint",
              [&](const std::string& text) {
                const std::string runner = lower_case(text);
                require_one_of("--runner", runner, {"auto", "none", "generate", "pooling"});
                if (runner == "generate" || runner == "pooling") task.pools = runner == "pooling";
              });
  flags.value("--convert", "auto|embed|classify", "Use a language model as an embedder, or as a reranker",
              [take_task](const std::string& text) {
                require_one_of("--convert", lower_case(text), {"auto", "none", "embed", "classify"});
                take_task(lower_case(text));
              });
  flags.value("--task", "", "", [take_task](const std::string& text) {
    require_one_of("--task", lower_case(text), {"auto", "none", "generate", "embed", "embedding", "classify", "score"});
    take_task(lower_case(text));
  });
  flags.json("--pooler-config", "pooling_type, use_activation and dimensions, in place of the checkpoint's",
             task.pooler);
  flags.json("--override-pooler-config", "", task.pooler);
}

void add_text_flags(Flags& flags, TextOptions& text) {
  flags.group("Text");
  flags.text("--tokenizer", "MODEL", "Take the tokenizer and template from there", text.tokenizer);
  flags.text("--tokenizer-revision", "REF", "Of --tokenizer (main)", text.tokenizer_revision);
  flags.enables("--skip-tokenizer-init", "Serve token ids even if there is no tokenizer", text.skip_tokenizer);
  flags.text("--chat-template", "FILE|TEXT", "In place of the checkpoint's", text.chat.chat_template);
  flags.text("--chat-template-content-format", "auto|string|openai", "How content reaches the template",
             text.chat.content_format);
  flags.text("--default-chat-template-kwargs", "JSON", "A request's own values win", text.chat.template_kwargs);
  flags.toggle("--enable-auto-tool-choice", "Always so", [](bool) {});
  flags.text("--tool-call-parser", "NAME", "Chosen from the model by default", text.chat.tool_call_parser);
  flags.text("--reasoning-parser", "NAME", "Chosen from the model by default", text.chat.reasoning_parser);
  flags.text("--generation-config", "auto|vllm|DIR", "Where sampling defaults come from; vllm is none",
             text.generation_config);
  flags.json("--override-generation-config", "Laid over those defaults", text.generation_overrides);
}

}  // namespace nibble
