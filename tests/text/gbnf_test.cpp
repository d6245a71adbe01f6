#include "text/grammar/gbnf.h"

#include "support/errors.h"

namespace nibble::testing {
namespace {

std::string lark_of(const std::string& body) {
  const std::string lark = gbnf_to_lark("root ::= " + body);
  return lark.substr(lark.find(": ", lark.find('\n')) + 2);
}

TEST(Gbnf, ACharacterStandsForItself) {
  EXPECT_EQ(lark_of("[+--]"), R"(/[\x2b-\x2d]/)");
  EXPECT_EQ(lark_of("[a-c-e]"), R"(/[a-c\x2de]/)");
  EXPECT_EQ(lark_of(R"([^\x41-\x5a\]-])"), R"(/[^\x41-\x5a\x5d\x2d]/)");
  EXPECT_EQ(lark_of(R"("\<é\>\n")"), R"(/<é>\n/)");
  EXPECT_EQ(lark_of("[^]"), lark_of("."));
}

TEST(Gbnf, RefusesWhatItWouldMisread) {
  EXPECT_TRUE(fails_with([] { lark_of(R"("abc)"); }, {"closing \"", "abc"}));
  EXPECT_TRUE(fails_with([] { lark_of(R"([abc\])"); }, {"closing ]"}));
  EXPECT_TRUE(fails_with([] { lark_of(R"("\x4")"); }, {"2 hexadecimal"}));
  EXPECT_TRUE(fails_with([] { lark_of("[]"); }, {"empty class"}));
  EXPECT_TRUE(fails_with([] { lark_of(R"("a" ::= "b")"); }, {"without a rule's name"}));
  for (const char* body : {R"(/ "a" /)", "é", "<think>", R"("a"{x})", "'a'"}) {
    EXPECT_TRUE(fails_with([&] { lark_of(body); }, {"not valid GBNF at"})) << body;
  }
}

}  // namespace
}  // namespace nibble::testing
