#include "base/strings.h"
#include "server/api/routes.h"

namespace nibble {
namespace {

// Other fields are allowed, and the manual has them all.
Json body_schema(std::string_view fields) {
  Json schema = {{"type", "object"}, {"properties", {{"model", {{"type", "string"}}}}}};
  for (const std::string& field : split(fields, ' ')) {
    const std::vector<std::string> parts = split(field, ':');
    const std::string name = replace_all(parts[0], "!", "");
    const std::vector<std::string> types = split(parts[1], '|');
    schema["properties"][name]["type"] = types.size() == 1 ? Json(types.front()) : Json(types);
    if (name != parts[0]) schema["required"].push_back(name);
  }
  return schema;
}

Json operation(const Route& route, bool has_keys) {
  Json described = {{"summary", route.summary}};
  if (route.is_folder()) {
    described["parameters"].push_back(
        {{"name", "id"}, {"in", "path"}, {"required", true}, {"schema", {{"type", "string"}}}});
  }
  if (!route.fields.empty()) {
    described["requestBody"]["required"] = true;
    described["requestBody"]["content"]["application/json"]["schema"] = body_schema(route.fields);
  }
  described["responses"]["200"]["description"] = "Success";
  described["responses"]["default"]["description"] = "An error, whose body gives its cause";
  if (has_keys && route.access == Access::key) described["security"].push_back({{"key", Json::array()}});
  return described;
}

}  // namespace

HttpResponse openapi(const ServerStatus& status) {
  Json document = {{"openapi", "3.1.0"}, {"info", {{"title", "nibble"}, {"version", NIBBLE_VERSION}}}};
  if (!status.options.root_path.empty()) document["servers"].push_back({{"url", status.options.root_path}});
  for (const Route& route : routes()) {
    if (!route.is_offered(status.options)) continue;
    const std::string path = std::string(route.path) + (route.is_folder() ? "{id}" : "");
    document["paths"][path][lower_case(route.method)] = operation(route, !status.options.api_keys.empty());
  }
  document["components"]["securitySchemes"]["key"] = {{"type", "http"}, {"scheme", "bearer"}};
  return {200, to_json_text(document)};
}

}  // namespace nibble
