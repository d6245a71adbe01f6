#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <string>
#include <string_view>

#include "base/error.h"

namespace nibble::testing {

// A bare connection to a server on this machine, for sending what no HTTP library would.
class Client {
 public:
  explicit Client(const std::string& url) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    const timeval patience{.tv_sec = 60};
    const int buffer_bytes = 64 << 10;
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(socket_, SOL_SOCKET, SO_RCVBUF, &buffer_bytes, sizeof buffer_bytes);
    sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(std::stoi(url.substr(url.rfind(':') + 1)))};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    if (connect(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) fail("cannot connect to {}", url);
  }

  ~Client() { close(socket_); }
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;

  Client& send(std::string_view bytes) {
    ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    return *this;
  }

  // Everything so far, once it holds `marker` or the server has closed the connection.
  const std::string& read_until(std::string_view marker = {}) {
    std::array<char, 65536> buffer{};
    while (marker.empty() || received_.find(marker) == std::string::npos) {
      const ssize_t size = recv(socket_, buffer.data(), buffer.size(), 0);
      if (size < 0 && errno == EAGAIN) fail("the server went silent after: {}", printable(received_));
      if (size <= 0) break;
      received_.append(buffer.data(), size);
    }
    return received_;
  }

 private:
  int socket_;
  std::string received_;
};

// As HTTP/1.0, so that the response is not in chunks and ends with the connection.
inline std::string post_text(std::string_view path, std::string_view body, std::string_view headers = {}) {
  return fmt::format("POST {} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {}\r\n{}\r\n{}", path,
                     body.size(), headers, body);
}

}  // namespace nibble::testing
