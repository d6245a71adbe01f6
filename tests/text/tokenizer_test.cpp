#include <nlohmann/json.hpp>
#include <random>

#include "base/os/text_file.h"
#include "base/strings.h"
#include "support/errors.h"
#include "support/files.h"
#include "text/chat_model.h"
#include "text/reply/detokenizer.h"

namespace nibble::testing {
namespace {

TEST(Tokenizer, EncodesAndDecodesAsTransformers) {
  const Json cases = read_json_file(data_folder() / "text/encodings.json");
  ASSERT_FALSE(cases.empty());
  for (const Json& one : cases) {
    SCOPED_TRACE(one.dump());
    const ChatModel model(data_folder() / one["folder"].get<std::string>());
    const auto ids = one["ids"].get<std::vector<int32_t>>();
    EXPECT_EQ(model.tokenizer().encode(one["text"].get<std::string>(), one["special"].get<bool>()), ids);
    EXPECT_EQ(model.tokenizer().decode(ids), one["decoded"].get<std::string>());
  }
}

TEST(Tokenizer, FollowsItsConfigAsTransformers) {
  const Json cases = read_json_file(data_folder() / "text/tokenizer_configs.json");
  ASSERT_FALSE(cases.empty());
  for (const Json& one : cases) {
    SCOPED_TRACE(one["files"].dump());
    const TempFolder folder;
    std::filesystem::copy(data_folder() / one["folder"].get<std::string>() / "tokenizer.json", folder.path());
    for (const auto& [name, body] : one["files"].items()) folder.write(name, body.dump());
    const ChatModel model(folder.path());
    for (size_t i = 0; i < one["texts"].size(); ++i) {
      const auto ids = one["ids"][i].get<std::vector<int32_t>>();
      EXPECT_EQ(model.tokenizer().encode(one["texts"][i].get<std::string>(), true), ids);
      EXPECT_EQ(model.tokenizer().decode(ids), one["decoded"][i].get<std::string>());
    }
  }
}

TEST(Tokenizer, IgnoresAClassForAnotherKindOfVocabulary) {
  const TempFolder folder;
  std::filesystem::copy(tiny_model() / "tokenizer.json", folder.path());
  folder.write("tokenizer_config.json", R"({"tokenizer_class": "LlamaTokenizerFast"})");
  EXPECT_EQ(ChatModel(folder.path()).tokenizer().encode("a b", false),
            ChatModel(tiny_model()).tokenizer().encode("a b", false));
}

TEST(Tiktoken, HasAllItsSpecialIds) {
  const ChatModel model(data_folder() / "text/tiktoken");
  const Tokenizer& tokenizer = model.tokenizer();
  const int32_t first = tokenizer.find_added("[BOS]").value_or(0);
  EXPECT_EQ(tokenizer.size(), first + 256);
  EXPECT_EQ(model.end_tokens({}), std::vector{first + 1});
  EXPECT_TRUE(tokenizer.is_special(first + 2));
  EXPECT_FALSE(tokenizer.is_special(first + 3));
}

TEST(Tiktoken, SaysWhatIsWrongWithItsFiles) {
  const std::string ranks = read_text_file(data_folder() / "text/tiktoken/tiktoken.model");
  const std::string config = read_text_file(data_folder() / "text/tiktoken/tokenizer_config.json");
  const auto refused = [](const std::string& model, const std::string& settings, std::string_view cause) {
    const TempFolder folder;
    folder.write("tiktoken.model", model);
    folder.write("tokenizer_config.json", settings);
    return fails_with([&] { ChatModel(folder.path()).tokenizer(); }, {"tiktoken.model", cause});
  };
  EXPECT_TRUE(refused(ranks + "a?b 401\n", config, "'a?b 401'"));
  EXPECT_TRUE(refused(ranks + "e=p6 401\n", config, "'e=p6 401'"));
  EXPECT_TRUE(refused(ranks + "YWJj\n", config, "its rank"));
  EXPECT_TRUE(refused(ranks + "enp6 7\n", config, "7 twice"));
  EXPECT_TRUE(refused(ranks + "enp6 9999\n", config, "9999"));
  EXPECT_TRUE(refused(replace_all(ranks, "IQ== 0", "Ig== 0"), config, "twice"));
  EXPECT_TRUE(refused(replace_all(ranks, "IQ== 0", "enp6 0"), config, "0x21"));
  EXPECT_TRUE(refused("", config, "0x00"));
  EXPECT_TRUE(refused(ranks.substr(0, ranks.find(" 300\n") + 5), config, "incomplete"));
  EXPECT_TRUE(refused(ranks, replace_all(config, "<think>", "xyzzy"), "'xyzzy'"));
  EXPECT_TRUE(refused(ranks, replace_all(config, "TikToken", "Other"), "TikTokenTokenizer"));
}

TEST(Tokenizer, IdsOutsideTheVocabularyAreNoText) {
  const ChatModel model(tiny_model());
  EXPECT_EQ(model.tokenizer().decode(std::vector<int32_t>{-1, 4, 320, 1 << 30}), "!");
  EXPECT_EQ(Detokenizer(model.tokenizer()).push(100000), "");
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  EXPECT_TRUE(fails_with([] { ChatModel(tiny_model()).tokenizer().encode("a\xFF", false); }, {"utf-8"}));
}

TEST(Detokenizer, GivesWholeCharactersThatSumToTheDecodedText) {
  const ChatModel model(tiny_model());
  const Tokenizer& tokenizer = model.tokenizer();
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    std::vector<int32_t> tokens = tokenizer.encode("é日🙂", false);
    for (int i = 0; i < round % 8; ++i) tokens.insert(tokens.begin() + random() % tokens.size(), random() % 330);
    Detokenizer detokenizer(tokenizer, false);
    std::string text;
    for (const int32_t token : tokens) {
      const std::string piece = detokenizer.push(token);
      ASSERT_NO_THROW(Json(piece).dump());  // which checks UTF-8
      text += piece;
    }
    EXPECT_EQ(text + detokenizer.finish(), tokenizer.decode(tokens));
  }
}

TEST(Detokenizer, KeepsALeadingSpaceAndChosenSpecialTokens) {
  const ChatModel model(data_folder() / "text/sentencepiece");
  Detokenizer detokenizer(model.tokenizer(), true, {2});
  std::string text;
  for (const int32_t token : model.tokenizer().encode("Hello<late></s>", true)) text += detokenizer.push(token);
  EXPECT_EQ(text, " Hello</s>");
}

TEST(StopStrings, CutAtTheFirstToCompleteHoweverTheTextArrives) {
  const std::vector<std::string> stops = {"abab", "bac", "cc", "acc"};
  std::mt19937 random(2);
  for (int round = 0; round < 2000; ++round) {
    std::string text;
    for (int i = 0; i < 12; ++i) text += "abc"[random() % 3];
    const bool include = round % 2 == 1;
    std::string expected = text;
    std::optional<std::string> hit;
    for (size_t end = 1; end <= text.size() && !hit; ++end) {
      for (const std::string& stop : stops) {
        if (text.substr(0, end).ends_with(stop)) hit = stop;
      }
      if (hit) expected = text.substr(0, include ? end : end - hit->size());
    }

    StopStrings scanner(stops, include);
    std::string seen;
    for (size_t at = 0, size = 0; at < text.size(); at += size) {
      seen += scanner.push(text.substr(at, size = 1 + random() % 5));
    }
    EXPECT_EQ(seen + scanner.finish(), expected) << text;
    EXPECT_EQ(scanner.hit(), hit) << text;
  }
}

}  // namespace
}  // namespace nibble::testing
