#pragma once

#include <optional>

// systemd's socket activation and readiness protocol. Without systemd, these do nothing.
namespace nibble {

struct InheritedSocket {
  int descriptor = -1;
  int family = 0;
};

// The listening socket that this process was started with. Throws if it was given any other kind, or several.
std::optional<InheritedSocket> inherited_socket();

void notify_ready();
void notify_stopping();

}  // namespace nibble
