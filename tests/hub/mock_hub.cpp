#include "hub/mock_hub.h"

#include <netinet/in.h>
#include <openssl/evp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "base/strings.h"

namespace nibble::testing {
namespace {

HttpRequest read_request(int connection) {
  std::string text;
  std::array<char, 4096> piece{};
  while (!text.ends_with("\r\n\r\n")) {
    const ssize_t size = read(connection, piece.data(), piece.size());
    if (size <= 0) break;
    text.append(piece.data(), size);
  }
  std::erase(text, '\r');
  std::istringstream lines(text);
  HttpRequest request;
  lines >> request.method >> request.target;
  for (std::string line; std::getline(lines, line);) {
    const size_t colon = line.find(": ");
    if (colon == std::string::npos) continue;
    request.headers[lower_case(line.substr(0, colon))] = line.substr(colon + 2);
  }
  return request;
}

std::string hash(const EVP_MD* kind, const std::string& content) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  EVP_Digest(content.data(), content.size(), digest.data(), &size, kind, nullptr);
  std::string hex;
  for (unsigned i = 0; i < size; ++i) hex += fmt::format("{:02x}", digest[i]);
  return hex;
}

std::string percent_decode(std::string text) {
  for (size_t i = text.find('%'); i != std::string::npos; i = text.find('%', i + 1)) {
    text.replace(i, 3, 1, static_cast<char>(std::stoi(text.substr(i + 1, 2), nullptr, 16)));
  }
  return text;
}

}  // namespace

MockServer::MockServer(Handler handler) : handler_(std::move(handler)), listener_(socket(AF_INET, SOCK_STREAM, 0)) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(listener_, generic, size) != 0 || listen(listener_, 64) != 0 ||
      getsockname(listener_, generic, &size) != 0) {
    fail("cannot listen on loopback");
  }
  port_ = ntohs(address.sin_port);
  thread_ = std::thread([this] {
    for (int connection = 0; (connection = accept(listener_, nullptr, nullptr)) >= 0; close(connection)) {
      answer(connection);
    }
  });
}

MockServer::~MockServer() {
  shutdown(listener_, SHUT_RDWR);
  thread_.join();
  close(listener_);
}

std::vector<HttpRequest> MockServer::take_requests() {
  const std::lock_guard lock(mutex_);
  return std::exchange(requests_, {});
}

void MockServer::answer(int connection) {
  const HttpRequest request = read_request(connection);
  if (request.method.empty()) return;
  const std::lock_guard lock(mutex_);
  requests_.push_back(request);
  HttpResponse response = handler_(request);
  response.headers.try_emplace("Content-Length", std::to_string(response.body.size()));
  std::string text = fmt::format("HTTP/1.1 {} Mock\r\nConnection: close\r\n", response.status);
  for (const auto& [name, value] : response.headers) text += fmt::format("{}: {}\r\n", name, value);
  text += "\r\n" + response.body.substr(0, request.method == "HEAD" ? 0 : response.hang_up_after);
  send(connection, text.data(), text.size(), MSG_NOSIGNAL);
}

std::string MockHub::etag(const std::string& name) const {
  const std::string& bytes = files.at(name);
  if (name.ends_with(".safetensors")) return hash(EVP_sha256(), bytes);
  return hash(EVP_sha1(), fmt::format("blob {}", bytes.size()) + '\0' + bytes);
}

HttpResponse MockHub::tampered(const HttpRequest& request, HttpResponse response) const {
  if (tamper) tamper(request, response);
  return response;
}

std::string MockHub::file_name(const HttpRequest& request) const {
  return percent_decode(request.target.substr(request.target.find(commit) + commit.size() + 1));
}

HttpResponse MockHub::answer(const HttpRequest& request) const {
  if (request.target.find("/api/models/owner/model/revision/") != std::string::npos) {
    std::string siblings;
    for (const auto& [name, bytes] : files) {
      siblings += fmt::format(R"({}{{"rfilename": "{}"}})", siblings.empty() ? "" : ",", name);
    }
    return {.body = fmt::format(R"({{"sha": "{}", "siblings": [{}]}})", commit, siblings)};
  }
  const size_t pinned = request.target.find(commit);
  if (pinned == std::string::npos) return {.status = 401, .headers = {{"X-Error-Code", "RepoNotFound"}}};
  if (!redirects || request.target.starts_with("/stored/")) return content(request);

  const std::string name = file_name(request);
  HttpResponse response{.status = 307, .body = "Redirecting"};
  response.headers = {{"Location", "/stored/" + request.target.substr(pinned)},
                      {"X-Linked-Etag", '"' + etag(name) + '"'}};
  if (name.ends_with(".safetensors")) {
    response.status = 302;
    response.headers["Location"].insert(0, storage.url());
    response.headers["X-Linked-Size"] = std::to_string(files.at(name).size());
  }
  return response;
}

HttpResponse MockHub::content(const HttpRequest& request) const {
  const std::string name = file_name(request);
  const std::string& bytes = files.at(name);
  HttpResponse response{.headers = {{"ETag", redirects ? "\"storage\"" : "W/\"" + etag(name) + '"'}}, .body = bytes};
  if (honours_ranges && request.headers.contains("range")) {
    const std::string range = request.headers.at("range").substr(std::string_view("bytes=").size());
    const size_t first = std::stoul(range);
    if (first >= bytes.size()) return {.status = 416};
    const size_t last = range.ends_with('-') ? bytes.size() : std::stoul(range.substr(range.find('-') + 1));
    response.status = 206;
    response.body = bytes.substr(first, last - first + 1);
    response.headers["Content-Range"] =
        fmt::format("bytes {}-{}/{}", first, first + response.body.size() - 1, bytes.size());
  }
  return response;
}

}  // namespace nibble::testing
