#include "text/templates/jinja.h"

#include <nlohmann/json.hpp>
#include <thread>
#include <vector>

#include "support/errors.h"
#include "support/files.h"

namespace nibble::testing {
namespace {

void expect_to_fail_alone(const std::string& source, const char* cause, std::chrono::seconds time = kMaxRenderTime) {
  EXPECT_TRUE(fails_with([&] { render_jinja(source, Json::object(), time); }, {"the chat template", cause}));
  EXPECT_EQ(render_jinja("{{ a }}", {{"a", "still here"}}), "still here");
}

// The variables come first in the file.
TEST(Jinja, RendersAsTransformers) {
  const Json cases = read_json_file(data_folder() / "text/renderings.json");
  ASSERT_GT(cases.size(), 1);
  for (size_t i = 1; i < cases.size(); ++i) {
    const std::string source = cases[i]["template"];
    EXPECT_NO_THROW(EXPECT_EQ(render_jinja(source, cases[0]), cases[i]["text"].get<std::string>()) << source) << source;
  }
}

TEST(Jinja, SurvivesAnOverflowOfTheStack) {
  expect_to_fail_alone("{% set n = namespace() %}{% set n.s = n %}{{ n }}", "stack");
  expect_to_fail_alone("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion");
  std::string chain = "{{ a";
  for (int i = 0; i < 500'000; ++i) chain += "+a";
  EXPECT_TRUE(fails_with([&] { check_jinja_syntax(chain + " }}"); }, {"stack"}));
}

TEST(Jinja, BoundsMemoryTimeAndText) {
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // they end the worker in their own way
  expect_to_fail_alone("{% set n = namespace(s='a') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
                       "of memory");
  expect_to_fail_alone("{{ 'a'.ljust(10 ** 10) }}", "of memory");
#endif
  expect_to_fail_alone("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
                       "processor time", std::chrono::seconds(1));
  expect_to_fail_alone("{% for i in range(700) %}{{ 'x' * 99999 }}{% endfor %}", "more than 64");
}

TEST(Jinja, DoesNotChargeOneRunForWhatOthersLeaked) {
  const std::string leak = "{% set n = namespace(s='a' * size) %}{% set n.self = n %}ok";
  for (int i = 0; i < 30; ++i) ASSERT_EQ(render_jinja(leak, {{"size", 20'000'000}}), "ok");
}

TEST(Jinja, KeepsThreadsApart) {
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([thread] {
      for (int i = thread; i < 200; i += 4) EXPECT_EQ(render_jinja("{{ i }}", {{"i", i}}), std::to_string(i));
    });
  }
}

}  // namespace
}  // namespace nibble::testing
