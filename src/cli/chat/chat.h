#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/input_processor.h"

namespace nibble {

// From what the user calls it: a file, or a URL.
std::string image_url_for(const std::string& name, MediaAccess access);

// A conversation with a model, which keeps itself within the context.
class Chat {
 public:
  // `settings` has all of each turn's request but its conversation.
  Chat(const InputProcessor& inputs, ImageInput images, Generator& generator, GenerationRequest settings)
      : inputs_(inputs), images_(std::move(images)), generator_(generator), settings_(std::move(settings)) {}

  // Prints the answer. If it throws, or is stopped before a word of it, the chat is as it was.
  void ask(std::string_view question);
  // A file or a URL, for the next question.
  void add_image(const std::string& name);
  void clear();
  bool can_go_on() const { return generator_.healthy(); }

  std::string system_prompt;            // none if empty
  std::vector<std::string> image_urls;  // for the next question

 private:
  PreparedRequest prepare(const Conversation& turns) const;
  PreparedRequest make_room(Conversation& turns) const;

  const InputProcessor& inputs_;
  ImageInput images_;
  Generator& generator_;
  GenerationRequest settings_;
  Conversation turns_;  // a question, its answer, and so on
};

}  // namespace nibble
