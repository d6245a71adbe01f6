#include "export/export.h"

#include <iostream>

#include "base/log/log.h"
#include "base/os/topology.h"
#include "base/strings.h"
#include "cli/commands/commands.h"
#include "cli/commands/text_windows.h"
#include "cli/startup.h"

namespace nibble {
namespace {

constexpr int kCalibrationTokens = 65536;

Scheme scheme_of(const WriteOptions& write) {
  const std::string name = lower_case(write.scheme);
  if (write.bits != 0 && !name.starts_with("w4")) {
    fail_usage("--bits mixes 4 and 8 bits, so its --scheme is W4A16 or W4A16_ASYM");
  }
  if (write.group != 0 && !name.starts_with("w")) {
    fail_usage("{} has groups of its own, and takes no --group-size", write.scheme);
  }
  if (name == "fp8") return {CodeKind::fp8};
  if (name == "nvfp4") return {CodeKind::fp4, ScaleKind::e4m3, 16};
  return {name == "w8a16" ? CodeKind::int8 : CodeKind::int4, ScaleKind::bf16, write.group != 0 ? write.group : 128,
          name == "w4a16_asym"};
}

// From all through the text.
Windows sample_windows(Windows all, int tokens) {
  const size_t count = std::clamp<size_t>(tokens / all.front().size(), 1, all.size());
  Windows taken;
  for (size_t index = 0; index < count; ++index) taken.push_back(std::move(all[index * all.size() / count]));
  return taken;
}

int64_t quantize(const LoadPlan& plan, const Options& options, const Scheme& scheme, ExportOptions& output) {
  const WriteOptions& write = options.write;
  QuantizeOptions settings{scheme, write.bits};
  output.record.emplace_back("scheme", write.scheme);
  if (write.bits != 0) output.record.emplace_back("bits", fmt::format("{}", write.bits));
  std::string method = "rounding, with a search for each scale";
  if (!write.text_file.empty()) {
    settings.windows = sample_windows(read_windows(write.text_file, output.source, plan, options),
                                      write.calibration_tokens.value_or(kCalibrationTokens));
    size_t tokens = 0;
    for (const std::vector<int32_t>& window : settings.windows) tokens += window.size();
    method =
        fmt::format("GPTQ, on {} tokens of {}", tokens, std::filesystem::path(write.text_file).filename().string());
  }
  log_info("quantizing to {} by {}", write.scheme, printable(method));
  output.record.emplace_back("method", method);
  return quantize_checkpoint(plan, settings, output);
}

}  // namespace

int write_checkpoint(const Options& options) {
  const WriteOptions& write = options.write;
  const PlanOptions& asked = options.model.plan;
  if (asked.random_weights || asked.must_be_quantized || asked.quantize_rest || asked.overrides || asked.fp8_cache ||
      asked.ranks > 1 || asked.stages > 1 || options.model.placement.replicas > 1 || find_mpi_launch()) {
    fail_usage(
        "a checkpoint is written by one process from the model as it is stored. Leave out mpirun, -tp, -pp, -dp, "
        "--hf-overrides, --load-format, --kv-cache-dtype, --quantization and --quantize-rest");
  }
  if (write.folder.empty()) fail_usage("OUT is empty. Name a new folder");
  const Scheme scheme = scheme_of(write);
  if (write.calibration_tokens && write.text_file.empty()) {
    fail_usage("--calibration-tokens needs a --text to take them from");
  }
  // A slip in its name should not wait for a download.
  if (!write.text_file.empty() && !std::filesystem::exists(write.text_file)) {
    fail("--text {} does not exist", printable(write.text_file));
  }
  for (const std::string& note : options.notes) log_info("{}", note);
  if (options.model.placement.device != DeviceKind::cpu) log_info("--device has no effect: this runs on the CPU");
  ModelLocation location = options.model.location;
  location.with_companions = true;
  ExportOptions output{
      .source = resolve_model(
          location, [&](const ModelHeaders& headers) { plan_load(headers.folder, asked).findings.throw_problems(); }),
      .folder = write.folder,
      .language_model_only = options.model.language_model_only,
      .shard_bytes = write.shard_bytes,
      .threads = options.model.placement.all_threads()};
  const LoadPlan plan = plan_load(output.source, asked);
  plan.findings.throw_problems();
  // A folder's whole path is nobody else's business.
  const bool local = std::filesystem::is_directory(location.model);
  output.record = {{"producer", "nibble " NIBBLE_VERSION},
                   {"source", local ? std::filesystem::canonical(location.model).filename().string() : location.model},
                   {"source_format", plan.quantization}};
  if (!local) output.record.emplace_back("source_revision", output.source.filename().string());
  if (options.command == Command::convert) output.record.emplace_back("method", "conversion to " + write.format);
  const int64_t bytes = options.command == Command::convert ? convert_checkpoint(plan, write.format, output)
                                                            : quantize(plan, options, scheme, output);
  int64_t stored = 0;
  for (const Tensor& tensor : plan.store->tensors()) stored += std::ssize(tensor.bytes);
  std::cout << fmt::format("Wrote {}: {}, from {}\n", printable(write.folder), format_bytes(bytes),
                           format_bytes(stored));
  return 0;
}

}  // namespace nibble
