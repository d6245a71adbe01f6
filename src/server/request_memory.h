#pragma once

#include <cstddef>
#include <string_view>

#include "server/api/api.h"

// The most memory that each stage of a request may take, which it leases first.
namespace nibble {

// For the document and the copies of it that rendering makes.
size_t memory_to_prepare(std::string_view body);
// Of that, what a parsed body holds while it waits for another worker.
size_t memory_to_wait(size_t body_bytes, size_t memory_to_prepare);
// From its submission to its first token.
size_t memory_to_run(const PreparedRequest& prepared, const TaskRules& task, size_t memory_to_prepare);
// For each token, until a whole response is written.
size_t memory_per_token(const PreparedRequest& prepared);

}  // namespace nibble
