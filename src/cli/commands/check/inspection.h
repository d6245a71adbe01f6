#pragma once

#include "cli/commands/check/check_report.h"
#include "cli/flags/options.h"

namespace nibble {

// Finds, without loading it, all that would keep the command from running the model.
void inspect(const ModelHeaders& headers, const Options& options, CheckReport& report);

// `vocabulary_unread` if `text` was made without the tokenizer that the model has.
ChosenParsers chosen_parsers(const ChatModel& text, const ChatOptions& options, bool vocabulary_unread = false);

}  // namespace nibble
