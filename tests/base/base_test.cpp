#include <gtest/gtest.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/findings.h"
#include "base/json.h"
#include "base/numbers.h"
#include "base/os/mapped_file.h"
#include "base/pattern.h"
#include "base/range.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "support/errors.h"
#include "support/files.h"

namespace nibble::testing {
namespace {

using namespace std::string_literals;

TEST(Printable, EscapesWhatATerminalWouldObey) {
  EXPECT_EQ(printable("a\x1b[2J\n"), "a\\x1b[2J\\x0a");
  EXPECT_EQ(printable("\xC2\x9B"
                      "1m"),
            "\\xc2\\x9b1m");
  EXPECT_EQ(printable("\x9B\xFF\xE2\x82"), "\\x9b\\xff\\xe2\\x82");
  EXPECT_EQ(printable("naïve 模型 🙂"), "naïve 模型 🙂");
  EXPECT_EQ(printable("ab模型", 4), "ab...");
}

TEST(Utf8, ReplacesEachIllFormedRunOnce) {
  EXPECT_EQ(to_valid_utf8("a\xE6\x97z\xC0\x80\xED\xA0\x80\xF4\x90\xF0\x9F\x99"), "a�z��������");
}

TEST(Strings, LoweringLeavesOtherScriptsAlone) { EXPECT_EQ(lower_case("@AZ[-É"), "@az[-É"); }

TEST(Findings, FoldsMessagesThatDifferOnlyInNumbers) {
  Findings findings;
  for (const int layer : {3, 12, 31}) findings.attempt([&] { fail("layer {} is missing", layer); });
  EXPECT_TRUE(findings.attempt([] {}));
  findings.problems.add("the head is missing");
  EXPECT_TRUE(
      fails_with([&] { findings.throw_problems(); }, {"2 problems", "layer 3 is missing (and 2 like it)", "the head"}));
}

TEST(Json, KeepsKeyOrderAndTheLastOfRepeatedKeys) {
  EXPECT_EQ(parse_json(R"({"b": 1, "a": [true, {"x": null}, -2.5], "b": "2"})", "text").dump(),
            R"({"b":"2","a":[true,{"x":null},-2.5]})");
}

TEST(Json, NamesItsSourceWhenItRefuses) {
  EXPECT_TRUE(fails_with([] { parse_json("{\"a\": }", "body"); }, {"body", "column 7"}));
  EXPECT_TRUE(fails_with([] { parse_json(std::string(kMaxJsonDepth + 1, '['), "body"); }, {"body", "nested"}));
  EXPECT_EQ(parse_json("\"" + std::string(500, '[') + "\"", "body").get<std::string>().size(), 500);
}

TEST(Json, ReadsLongStringsWhereverTheyAre) {
  const std::string plain(100'000, 'a');
  const Json document = {{"x\"", {"", plain + "1", 2, plain + "\n", "\\", plain + "é"}}, {plain + "2", plain + "3"}};
  EXPECT_TRUE(parse_json(document.dump(), "body") == document);
  EXPECT_TRUE(fails_with([&] { parse_json("[\"" + plain + "\", }", "body"); }, {"body", "column 100006"}));
  EXPECT_TRUE(fails_with([&] { parse_json("[\"" + plain, "body"); }, {"body", "closing quote"}));
}

TEST(Json, ReadsFilesAsEditorsAndPythonSaveThem) {
  const TempFolder folder;
  EXPECT_EQ(read_json_file(folder.write("a", "\xEF\xBB\xBF{\r\n\"a\": [NaN, -Infinity, \"NaN\"]}")).dump(),
            R"({"a":[null,null,"NaN"]})");
  EXPECT_EQ(read_json_file(folder.write("b", "\xFF\xFE\"\0\xE9\0\"\0"s)), "é");
  EXPECT_TRUE(
      fails_with([&] { read_json_file(folder.write("c.json", "version https://git-lfs.github.com/spec/v1\n")); },
                 {"c.json", "LFS"}));
}

TEST(Pattern, IsAnchoredAtTheStartOnly) {
  EXPECT_TRUE(Pattern(R"(layers\.\d+)").matches("layers.12.mlp"));
  EXPECT_FALSE(Pattern("mlp|gate").matches("layers.12.gate"));
}

TEST(Pattern, RefusesWhatCannotBeCompiledOrWouldNotEnd) {
  EXPECT_TRUE(fails_with([] { Pattern("(a"); }, {"(a", "not a regular expression"}));
  EXPECT_TRUE(fails_with([] { Pattern("(.*.*)*[xy]{2}$").matches(std::string(60, 'a')); }, {"cannot be matched"}));
}

TEST(Numbers, HalfFloatsSurviveARoundTrip) {
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    const auto half = static_cast<uint16_t>(bits);
    ASSERT_TRUE(std::isnan(f16_to_float(half)) || float_to_f16(f16_to_float(half)) == half) << bits;
    ASSERT_TRUE(std::isnan(bf16_to_float(half)) || float_to_bf16(bf16_to_float(half)) == half) << bits;
  }
  EXPECT_EQ(f16_to_float(0x7BFF), 65504);
  EXPECT_EQ(f16_to_float(1), 0x1p-24F);
}

TEST(Numbers, SmallFloatsHaveTheirPublishedValues) {
  EXPECT_EQ(e4m3_to_float(0x7E), 448);
  EXPECT_EQ(e4m3_to_float(0x81), -0x1p-9F);
  EXPECT_TRUE(std::isnan(e4m3_to_float(0xFF)));
  EXPECT_EQ(e8m0_to_float(0), 0x1p-127F);
  EXPECT_TRUE(std::isnan(e8m0_to_float(0xFF)));
  EXPECT_EQ(e2m1_to_float(1), 0.5F);
  EXPECT_EQ(e2m1_to_float(15), -6);
}

TEST(Range, EvenPartsCoverTheWhole) {
  EXPECT_EQ(even_part(8, 3, 0), (Range{0, 3}));
  EXPECT_EQ(even_part(8, 3, 1), (Range{3, 3}));
  EXPECT_EQ(even_part(8, 3, 2), (Range{6, 2}));
  EXPECT_TRUE(even_part(2, 3, 2).empty());
}

TEST(MappedFile, EvictingLosesNothing) {
  const TempFolder folder;
  const MappedFile file(folder.write("file", std::string(20000, 'f')));
  const std::vector<std::byte> memory(20000, std::byte{7});
  MappedFile::evict(file.bytes().subspan(100));
  MappedFile::evict(memory);
  EXPECT_EQ(file.text(), std::string(20000, 'f'));
  EXPECT_EQ(memory[10000], std::byte{7});
}

}  // namespace
}  // namespace nibble::testing
