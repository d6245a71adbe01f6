#pragma once

namespace nibble {

// From now on a thread of its own writes the log, so that a reader who pauses stalls nobody. If it falls too far
// behind, the oldest lines are dropped, and a later line counts them. Call it before other threads log.
void start_background_log();

// Waits a moment for the lines so far to be written. If they were not, standard error is stuck, and so would exit() be.
bool flush_log();

}  // namespace nibble
