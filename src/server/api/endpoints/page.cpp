#include "server/api/routes.h"
#include "server/web_page.h"

// The web page, and what it shows that no other route gives.
namespace nibble {
namespace {

// 0.7, and not the 0.699999988 that the float is.
double as_written(float value) { return std::stod(fmt::format("{}", value)); }

Json describe_sampling(const SamplingParams& sampling) {
  return {{"temperature", as_written(sampling.temperature)},
          {"top_p", as_written(sampling.top_p)},
          {"top_k", sampling.top_k},
          {"min_p", as_written(sampling.min_p)},
          {"presence_penalty", as_written(sampling.presence_penalty)},
          {"frequency_penalty", as_written(sampling.frequency_penalty)},
          {"repetition_penalty", as_written(sampling.repetition_penalty)}};
}

}  // namespace

HttpResponse web_page(const ServerStatus& /*status*/) {
  // The rest of its policy is in the page, but a page cannot forbid its own framing.
  return {200,
          std::string(web_page_html()),
          "text/html; charset=utf-8",
          {{"Content-Security-Policy", "frame-ancestors 'none'"}, {"Cache-Control", "no-cache"}}};
}

HttpResponse load_plans(const ServerStatus& status) {
  Json list = Json::array();
  for (const ModelList::Entry& entry : status.models.entries()) {
    const ServedModel& model = entry.api.model;
    Json& described = list.emplace_back(model.describe_plan ? model.describe_plan() : Json::object());
    described["names"] = model.options.model_names;
    described["chats"] = model.task.kind == ModelTask::generate && model.text.has_template();
    described["sampling"] = describe_sampling(default_sampling(model.defaults));
  }
  return {200, to_json_text({{"models", list}})};
}

}  // namespace nibble
