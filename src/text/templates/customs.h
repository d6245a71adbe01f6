#pragma once

#include "base/json.h"

// What some models' makers do to a conversation in code of their own. Messages must be normalized.
namespace nibble {

// At every depth.
void sort_keys(Json& value);

// Gives each call the id functions.NAME:N, where N counts from the start, and each result its call's. Kimi sees the id
// in place of the name, and goes astray if it has another form.
void number_calls(Json& messages);

// As GLM-4 has them: each call is a message with the tool's name as "metadata", and a result has the role
// "observation".
void write_calls_as_metadata(Json& messages);

}  // namespace nibble
