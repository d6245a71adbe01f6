#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace nibble::testing {

struct HttpRequest {
  std::string method;
  std::string target;
  std::map<std::string, std::string> headers;  // by lower-case name
};

struct HttpResponse {
  int status = 200;
  std::map<std::string, std::string> headers;
  std::string body;
  size_t hang_up_after = std::string::npos;  // bytes of the body
};

// Answers one request a connection, on loopback.
class MockServer {
 public:
  using Handler = std::function<HttpResponse(const HttpRequest&)>;

  explicit MockServer(Handler handler);
  ~MockServer();

  std::string url() const { return "http://127.0.0.1:" + std::to_string(port_); }

  // Those received since the last call.
  std::vector<HttpRequest> take_requests();

 private:
  void answer(int connection);

  Handler handler_;
  int listener_ = -1;
  int port_ = 0;
  std::mutex mutex_;
  std::vector<HttpRequest> requests_;
  std::thread thread_;
};

// A Hub with the one model "owner/model". Like the real one, it redirects to storage on another origin for weights,
// and to a path of its own for other files.
struct MockHub {
  std::string commit = std::string(40, 'a');
  std::map<std::string, std::string> files;
  bool redirects = true;
  bool honours_ranges = true;
  std::function<void(const HttpRequest&, HttpResponse&)> tamper;  // sees each response of either server

  MockServer api{[this](const HttpRequest& request) { return tampered(request, answer(request)); }};
  MockServer storage{[this](const HttpRequest& request) { return tampered(request, content(request)); }};

  std::string etag(const std::string& name) const;

 private:
  HttpResponse tampered(const HttpRequest& request, HttpResponse response) const;
  HttpResponse answer(const HttpRequest& request) const;
  HttpResponse content(const HttpRequest& request) const;
  std::string file_name(const HttpRequest& request) const;
};

}  // namespace nibble::testing
