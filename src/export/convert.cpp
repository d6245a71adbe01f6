#include <utility>

#include "export/dequantize.h"
#include "export/rewrite.h"

namespace nibble {
namespace {

// Every module is looked at first, so that the user hears all that the format lacks, and at once.
void survey(std::span<const StoredModule* const> modules, const std::string& format, const LoadPlan& plan,
            Packer& packer) {
  Findings findings;
  for (const StoredModule* module : modules) {
    try {
      packer.survey(*module, read_scales(*module));
    } catch (const Error& error) {
      findings.problems.add(fmt::format("{} cannot express {}: {}", format, module->name, error.what()));
    }
    plan.store->evict();
  }
  findings.throw_problems();
}

}  // namespace

int64_t convert_checkpoint(const LoadPlan& plan, const std::string& format, const ExportOptions& output) {
  const std::vector<StoredModule> all = list_modules(plan);
  std::vector<const StoredModule*> modules;
  for (const StoredModule& module : all) {
    if (!module.is_plain()) modules.push_back(&module);
  }
  if (modules.empty()) {
    fail("this checkpoint is unquantized, so there is no packing to convert. `nibble quantize` makes one");
  }
  if (format == "bf16") return dequantize_checkpoint(plan, all, output);
  const std::unique_ptr<Packer> packer = format == "gptq"  ? make_gptq_packer()
                                         : format == "awq" ? make_awq_packer()
                                                           : make_compressed_tensors_packer();
  survey(modules, format, plan, *packer);

  ThreadPool pool(output.threads);
  Rewrite rewrite(plan, all, modules, packer.get(), output);
  for (const StoredModule* module : modules) {
    CodedMatrix matrix = read_scales(*module);
    read_codes(*module, matrix, pool);
    packer->write(*module, std::move(matrix), rewrite.writer());
    rewrite.finish_module(*module, read_bias(*module));
  }
  return rewrite.finish();
}

}  // namespace nibble
