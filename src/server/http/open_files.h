#pragma once

#include <cstddef>

namespace nibble {

// Raises the limit on open files, and gives how many of the `wanted` connections it allows. Warns if that is not all.
size_t make_room_for_connections(size_t wanted);

}  // namespace nibble
