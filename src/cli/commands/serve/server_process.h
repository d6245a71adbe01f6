#pragma once

#include <cstddef>
#include <cstdint>

// What a process that serves needs of its surroundings.
namespace nibble {

// Lets it outlive its terminal and the reader of its log. Call it before any thread starts.
void prepare_to_serve();

// What requests may hold, once the model is loaded. The model has `untouched_bytes` of host memory that it has yet to
// write to.
size_t memory_for_requests(int64_t untouched_bytes);

// These wait for no other thread.
[[noreturn]] void exit_now(int status);
void exit_soon(int status);

}  // namespace nibble
