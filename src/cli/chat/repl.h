#pragma once

#include "cli/chat/chat.h"
#include "cli/chat/line_editor.h"

namespace nibble {

// Takes messages and slash commands from the terminal until the user leaves.
void chat_at_terminal(Chat& chat, LineEditor& editor);

}  // namespace nibble
