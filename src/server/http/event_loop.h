#pragma once

#include <memory>
#include <string>

#include "server/http/http.h"
#include "server/server.h"

namespace nibble {

// The listening socket, and the one thread that moves every connection's bytes.
class EventLoop {
 public:
  // Listens at once, or throws.
  explicit EventLoop(const ServerOptions& options);
  ~EventLoop();

  std::string url() const;
  void run(HttpHandler& handler);

  // Any thread may call these. The first stop() lets open requests finish, and a second abandons them.
  void stop();
  // Gives a function that runs tasks on the loop. It may outlive the loop, and then drops them.
  std::function<void(Task)> poster() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// Throws if the certificate or its key cannot be used.
void check_tls_files(const ServerOptions& options);

}  // namespace nibble
