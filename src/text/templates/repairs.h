#pragma once

#include <span>
#include <string>
#include <vector>

#include "text/templates/chat_template.h"
#include "text/templates/omissions.h"

// Other ways to say the same, for a template that drops or refuses something. All take normalized messages.
namespace nibble {

// A system message after the start joins the message before it, or after the assistant's becomes the user's. At the
// front it would change the whole prompt, and none of that would be in the prefix cache.
void join_late_instructions(Json& messages);

// Rearranges messages until the template shows them all, or throws. Calls that it has no way to show become text in
// `form`, or are left out if `brief`.
void restore_messages(Conversation& conversation, Omissions omissions, const CallForm& form, bool brief,
                      TryRender render);

// These add to the first system message, or else to the first user message. `brief` gives only signatures.
void write_tools_into_prompt(Conversation& conversation, const CallForm& form, bool brief);
void write_documents_into_prompt(Conversation& conversation);
void attach_tools_to_system_message(Conversation& conversation, std::string_view field);

// Gives tools the fields that the API makes optional. False if they lacked none.
bool complete_tools(Json& tools);
// The other levels of reasoning effort, the nearest first. Templates each know their own few.
std::vector<std::string_view> other_efforts(const Json& effort);
// Each changes the messages to suit some templates that would refuse them, and is false if it changed nothing.
using MessageRewrite = bool (*)(Json& messages);
std::span<const MessageRewrite> message_rewrites();

}  // namespace nibble
