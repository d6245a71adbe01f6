#include "server/http/systemd.h"

#include <sys/socket.h>

#include "base/error.h"

// From sd-daemon.h, which conda-forge does not ship with the library. systemd promises never to change them.
extern "C" {
int sd_listen_fds(int unset_environment);
int sd_is_socket(int descriptor, int family, int type, int listening);
int sd_notify(int unset_environment, const char* state);
}

namespace nibble {

std::optional<InheritedSocket> inherited_socket() {
  const int count = sd_listen_fds(/*unset_environment=*/0);
  if (count <= 0) return std::nullopt;
  if (count > 1) {
    fail("systemd passed {} sockets, and nibble listens on one. Leave one ListenStream= in the unit", count);
  }
  constexpr int kFirstPassed = 3;
  for (const int family : {AF_INET, AF_INET6, AF_UNIX}) {
    if (sd_is_socket(kFirstPassed, family, SOCK_STREAM, /*listening=*/1) > 0) {
      return InheritedSocket{kFirstPassed, family};
    }
  }
  fail("what systemd passed is not a listening TCP or Unix socket. The unit needs ListenStream= and Accept=no");
}

void notify_ready() { sd_notify(/*unset_environment=*/0, "READY=1"); }

void notify_stopping() { sd_notify(/*unset_environment=*/0, "STOPPING=1"); }

}  // namespace nibble
