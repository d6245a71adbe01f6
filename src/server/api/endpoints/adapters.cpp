#include "base/log/log.h"
#include "server/api/routes.h"

// vLLM's routes for loading and unloading LoRA adapters.
namespace nibble {
namespace {

constexpr size_t kMaxNameBytes = 256;
constexpr size_t kMaxPathBytes = 4096;

std::string required_text(const Fields& fields, const char* name, size_t max_bytes) {
  std::string text = fields.text(name).value_or("");
  if (text.empty() || text.size() > max_bytes || text.find('\0') != std::string::npos) {
    refuse(name, "'{}' must be a text of 1 to {} bytes", name, max_bytes);
  }
  return text;
}

// The one that `model` names, or that an adapter of this name has now, or else the first that takes adapters.
ModelList::Entry& choose_base(ModelList& models, const Fields& fields, const std::string& name) {
  if (const std::string base = fields.text("model").value_or(""); !base.empty()) return *models.named(base).entry;
  for (const ModelList::Choice& choice : models.adapters()) {
    if (choice.adapter->name == name) return *choice.entry;
  }
  for (ModelList::Entry& entry : models.entries()) {
    if (entry.api.model.open_adapter) return entry;
  }
  return models.entries().front();
}

}  // namespace

std::string load_adapter(ModelList& models, const Fields& fields) {
  const std::string name = required_text(fields, "lora_name", kMaxNameBytes);
  const std::string path = required_text(fields, "lora_path", kMaxPathBytes);
  const bool replaces = fields.flag("load_inplace", false);
  ModelList::Entry& base = choose_base(models, fields, name);
  if (!base.api.model.open_adapter) {
    refuse("model", "The model `{}` has no room for adapters. Serve it with --enable-lora.",
           printable(base.api.options.model_names.front()));
  }
  models.add_adapter(base, name, replaces, [&] { return base.api.model.open_adapter(name, path); });
  log_info("loaded the adapter '{}' from {}", printable(name), printable(path));
  return fmt::format("Success: LoRA adapter '{}' added successfully.", name);
}

std::string unload_adapter(ModelList& models, const Fields& fields) {
  const std::string name = required_text(fields, "lora_name", kMaxNameBytes);
  models.remove_adapter(name);
  log_info("unloaded the adapter '{}'", printable(name));
  return fmt::format("Success: LoRA adapter '{}' removed successfully.", name);
}

}  // namespace nibble
