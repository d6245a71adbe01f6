#include <algorithm>
#include <array>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "base/utf8.h"
#include "checkpoint/hub/inventory.h"
#include "checkpoint/hub/settings.h"
#include "cli/commands/check/inspection.h"
#include "cli/commands/commands.h"
#include "plan/attachment.h"

namespace nibble {
namespace {

constexpr size_t kMaxFormatBytes = 44;
constexpr size_t kMaxReasonBytes = 90;

struct Row {
  std::string model;
  hub::CachedRevision revision;
  std::string format;   // empty if it is not known
  std::string task;     // likewise
  std::string problem;  // empty if it runs
  std::string_view attachment;
};

Row inspect_revision(const hub::ModelCache& cache, const std::string& id, const hub::CachedRevision& revision,
                     const Options& options) {
  const std::filesystem::path folder = cache.snapshot(revision.commit);
  CheckReport report;
  Findings& findings = report.plan.findings;
  findings.attempt([&] { inspect({.folder = folder, .origin = ModelOrigin::cache}, options, report); });
  Row row{id, revision, report.plan.quantization};
  if (report.plan.spec) row.task = name_of(report.plan.spec->task.kind);
  if (!findings.ok()) row.problem = replace_all(findings.problems.items().front().text(), folder.string(), id);
  if (findings.ok() || report.plan.binding) return row;
  if (hub::has_partial_download(cache)) {
    row.problem = fmt::format("it is partly downloaded, and `nibble pull {}` goes on with that", id);
  } else {
    findings.attempt([&] { row.attachment = attachment_in(folder); });
  }
  return row;
}

std::vector<Row> find_rows(const std::filesystem::path& cache_folder, const Options& options) {
  std::vector<Row> rows;
  for (const std::string& id : hub::cached_models(cache_folder)) {
    const hub::ModelCache cache(cache_folder, id);
    try {
      const std::vector<hub::CachedRevision> revisions = hub::cached_revisions(cache);
      for (const hub::CachedRevision& one : revisions) rows.push_back(inspect_revision(cache, id, one, options));
      if (revisions.empty()) rows.push_back({.model = id, .problem = "no file of it has been downloaded whole"});
    } catch (const std::runtime_error& error) {
      rows.push_back({.model = id, .problem = error.what()});
    }
  }
  return rows;
}

std::string verdict(const Row& row) {
  if (!row.attachment.empty()) return fmt::format("only as {}", row.attachment);
  if (!row.problem.empty()) return "no: " + printable(row.problem, kMaxReasonBytes);
  return row.task == "generate" ? "yes" : fmt::format("yes, to {}", row.task);
}

std::string to_table(const std::vector<Row>& rows) {
  std::vector<std::array<std::string, 5>> lines = {{"MODEL", "REVISION", "SIZE", "FORMAT", "RUNS HERE"}};
  for (const Row& row : rows) {
    lines.push_back({row.model, printable(row.revision.name()), format_bytes(row.revision.bytes),
                     row.format.empty() ? "-" : printable(row.format, kMaxFormatBytes), verdict(row)});
  }
  std::array<size_t, 4> widths{};
  for (const auto& line : lines) {
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], count_characters(line[i]));
  }
  std::string text;
  for (const auto& line : lines) {
    text += fmt::format("{:{}}  {:{}}  {:>{}}  {:{}}  {}\n", line[0], widths[0], line[1], widths[1], line[2], widths[2],
                        line[3], widths[3], line[4]);
  }
  return text;
}

Json to_document(const std::vector<Row>& rows) {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  Json list = Json::array();
  for (const Row& row : rows) {
    list.push_back({{"model", row.model},
                    {"commit", or_null(row.revision.commit)},
                    {"refs", row.revision.refs},
                    {"bytes", row.revision.bytes},
                    {"quantization", or_null(row.format)},
                    {"task", or_null(row.task)},
                    {"ok", row.problem.empty()},
                    {"problem", or_null(row.problem)}});
  }
  return {{"models", list}};
}

}  // namespace

int list_models(const Options& options) {
  const std::filesystem::path cache_folder = hub::choose_cache_folder(options.model.location.cache_folder);
  const std::vector<Row> rows = find_rows(cache_folder, options);
  if (options.json) {
    std::cout << to_json_report(to_document(rows));
  } else if (rows.empty()) {
    std::cerr << fmt::format("There are no models in {}. `nibble pull MODEL` downloads one.\n",
                             printable(cache_folder.string()));
  } else {
    std::cout << to_table(rows);
  }
  return 0;
}

}  // namespace nibble
