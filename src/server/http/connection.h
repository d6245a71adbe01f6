#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "server/http/http.h"

namespace nibble {

// A socket, with or without TLS. One read and one write may be pending at a time.
class Transport {
 public:
  // Hears how many bytes moved: none if the connection has ended.
  using Moved = std::function<void(size_t)>;

  virtual ~Transport() = default;

  virtual void read_some(std::span<char> buffer, Moved done) = 0;
  virtual void write_some(std::span<const char> bytes, Moved done) = 0;
  virtual void end_output() = 0;
  virtual void close() = 0;
};

// What all connections share.
struct ConnectionContext {
  HttpHandler* handler = nullptr;
  std::function<void(Task)> post;
  double keep_alive_seconds = 0;
  double client_timeout_seconds = 0;
  double drain_grace_seconds = 0;  // for which an idle client may still send one request after drain()
  size_t transport_bytes = 0;      // the memory of each
};

// HTTP/1.1 with one client.
class Connection {
 public:
  static std::shared_ptr<Connection> start(std::unique_ptr<Transport> transport, std::string peer,
                                           const ConnectionContext& context);

  virtual ~Connection() = default;

  virtual void check_deadline(Clock::time_point now) = 0;
  // Closes once the request in progress, if there is one, has been answered.
  virtual void drain() = 0;
  virtual void close() = 0;
  virtual bool is_closed() const = 0;
  // For how long it has been without a request that was let in.
  virtual double idle_seconds(Clock::time_point now) const = 0;
};

}  // namespace nibble
