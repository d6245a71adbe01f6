#include "cli/flags/completion.h"

#include <algorithm>

#include "base/strings.h"
#include "checkpoint/hub/inventory.h"
#include "checkpoint/hub/settings.h"
#include "cli/flags/parser.h"

namespace nibble {
namespace {

constexpr std::string_view kBash = R"sh(_nibble() {
  local line
  COMPREPLY=()
  while IFS= read -r line; do
    if [[ $line == :files ]]; then
      compopt -o default 2>/dev/null
    else
      COMPREPLY+=("${line%%$'\t'*}")
    fi
  done < <("${1/#\~/$HOME}" __complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -F _nibble nibble
)sh";

constexpr std::string_view kZsh = R"sh(#compdef nibble
_nibble() {
  local -a lines candidates
  lines=(${(f)"$(${~words[1]} __complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  candidates=(${${lines:#:files}/$'\t'/:})
  _describe nibble candidates
  [[ $lines[-1] != :files ]] || _files
}
if [[ $funcstack[1] == _nibble ]]; then _nibble; else compdef _nibble nibble; fi
)sh";

constexpr std::string_view kFish = R"sh(function __nibble_complete
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    for line in ($words[1] __complete $words[2..] "$word" 2>/dev/null)
        if test "$line" = :files
            __fish_complete_path "$word"
        else
            printf '%s\n' $line
        end
    end
end
complete -c nibble -f -a '(__nibble_complete)'
)sh";

class Candidates {
 public:
  explicit Candidates(std::string_view begun) : begun_(begun) {}

  void add(std::string_view word, std::string_view description = "") {
    if (word.starts_with(begun_)) text_ += fmt::format("{}{}{}\n", word, description.empty() ? "" : "\t", description);
  }

  // A kind reads like "auto|cpu|cuda[:0,1]" or "FILE|TEXT": capitals stand for what the user supplies.
  void add_values(std::string_view kind, const std::filesystem::path& cache_folder) {
    bool files = false;
    for (const std::string& choice : split(replace_all(replace_all(kind, "...", ""), " ", ""), '|')) {
      if (choice == lower_case(choice)) add(choice.substr(0, choice.find('[')));
      if (choice == "MODEL" || choice == "ORIGINAL" || choice == "ID") {
        for (const std::string& id : hub::cached_models(hub::choose_cache_folder(cache_folder))) add(id);
      }
      for (const char* path : {"MODEL", "ORIGINAL", "OUT", "FILE", "DIR", "PATH"}) files |= choice == path;
    }
    if (files) text_ += fmt::format("{}\n", kCompleteFiles);
  }

  const std::string& text() const { return text_; }

 private:
  std::string_view begun_;
  std::string text_;
};

}  // namespace

std::string_view completion_script(std::string_view shell) {
  require_one_of("the shell", shell, {"bash", "zsh", "fish"});
  return shell == "bash" ? kBash : shell == "zsh" ? kZsh : kFish;
}

std::string complete_words(std::span<const std::string> words, const Flags& flags) {
  size_t positionals = 0;
  const Flag* awaits_value = nullptr;
  std::filesystem::path cache_folder;
  for (const std::string& word : words.first(words.size() - 1)) {
    if (word == "=") continue;  // bash cuts --flag=value in three
    if (word.starts_with('-')) {
      const Flag* flag = flags.find(long_form(word));
      awaits_value = flag != nullptr && flag->arity != Arity::none ? flag : nullptr;
      continue;
    }
    if (awaits_value == nullptr) ++positionals;
    if (awaits_value != nullptr && awaits_value->name == "--download-dir") cache_folder = word;
    awaits_value = nullptr;
  }
  Candidates candidates(words.back() == "=" ? "" : std::string_view(words.back()));
  const std::vector<Positional>& places = flags.positionals();
  if (words.back().starts_with('-')) {
    for (const Flag& flag : flags.all()) {
      if (!flag.help.empty()) candidates.add(flag.name, flag.help);
    }
  } else if (awaits_value != nullptr) {
    candidates.add_values(awaits_value->kind, cache_folder);
  } else if (positionals < places.size() || (!places.empty() && places.back().repeats)) {
    candidates.add_values(places[std::min(positionals, places.size() - 1)].name, cache_folder);
  }
  return candidates.text();
}

}  // namespace nibble
