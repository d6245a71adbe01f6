#include "server/http/event_loop.h"

// Asio 1.74 uses std::exchange without including its header.
#include <utility>

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/ssl/context.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <cstring>
#include <filesystem>
#include <mutex>

#include "base/error.h"
#include "base/log/log.h"
#include "server/http/connection.h"
#include "server/http/open_files.h"
#include "server/http/systemd.h"

namespace nibble {
namespace {

namespace asio = boost::asio;
using ErrorCode = boost::system::error_code;
using Executor = asio::io_context::executor_type;
using Protocol = asio::generic::stream_protocol;
using Socket = asio::basic_stream_socket<Protocol, Executor>;

constexpr auto kTick = std::chrono::milliseconds(100);
constexpr double kFlushSeconds = 1;    // for the errors that abandoned requests get
constexpr double kFailingSeconds = 2;  // for a health check to see that the server has failed
constexpr double kMinIdleSeconds = 1;  // before a connection gives way to a new one
// When systemd keeps the socket for a successor, a request that is already on its way must not be lost.
constexpr double kRestartGraceSeconds = 2;
constexpr size_t kTlsBytes = size_t{128} << 10;

auto reporting_to(Transport::Moved done) {
  return [done = std::move(done)](const ErrorCode& error, size_t size) { done(error ? 0 : size); };
}

Socket& socket_of(Socket& socket) { return socket; }
Socket& socket_of(asio::ssl::stream<Socket>& stream) { return stream.next_layer(); }

// With TLS, the handshake is the first part of the first read, and so has the same deadline.
template <class Stream>
class StreamTransport final : public Transport {
 public:
  template <class... Args>
  explicit StreamTransport(Args&&... args) : stream_(std::forward<Args>(args)...) {}

  void read_some(std::span<char> buffer, Moved done) override {
    stream_.async_read_some(asio::buffer(buffer.data(), buffer.size()), reporting_to(std::move(done)));
  }

  void write_some(std::span<const char> bytes, Moved done) override {
    stream_.async_write_some(asio::buffer(bytes.data(), bytes.size()), reporting_to(std::move(done)));
  }

  void end_output() override {
    ErrorCode ignored;
    socket_of(stream_).shutdown(Socket::shutdown_send, ignored);
  }

  void close() override {
    ErrorCode ignored;
    socket_of(stream_).close(ignored);
  }

  Stream& stream() { return stream_; }

 private:
  Stream stream_;
};

std::unique_ptr<asio::ssl::context> read_tls_files(const ServerOptions& options) {
  if (options.ssl_certfile.empty() && options.ssl_keyfile.empty()) return nullptr;
  if (options.ssl_certfile.empty()) fail_usage("--ssl-keyfile needs --ssl-certfile");
  auto tls = std::make_unique<asio::ssl::context>(asio::ssl::context::tls_server);
  SSL_CTX_set_min_proto_version(tls->native_handle(), TLS1_2_VERSION);
  SSL_CTX_set_options(tls->native_handle(), SSL_OP_NO_RENEGOTIATION);
  // Otherwise an encrypted key would wait for a password on the terminal.
  tls->set_password_callback([](size_t, asio::ssl::context::password_purpose) { return std::string(); });

  const auto check = [](const ErrorCode& error, const std::string& file, std::string_view expected) {
    if (!error) return;
    std::error_code ignored;
    fail("cannot use {} for TLS: {}. It should hold {}, as PEM.", printable(file),
         std::filesystem::exists(file, ignored) ? error.message() : "no such file", expected);
  };
  ErrorCode error;
  tls->use_certificate_chain_file(options.ssl_certfile, error);
  check(error, options.ssl_certfile, "the certificate chain");
  const std::string& key = options.ssl_keyfile.empty() ? options.ssl_certfile : options.ssl_keyfile;
  tls->use_private_key_file(key, asio::ssl::context::pem, error);
  if (!error && SSL_CTX_check_private_key(tls->native_handle()) != 1) error = asio::error::invalid_argument;
  check(error, key, "the certificate's private key, unencrypted");
  return tls;
}

std::optional<asio::ip::tcp::endpoint> as_tcp(const Protocol::endpoint& endpoint) {
  if (endpoint.protocol().family() != AF_INET && endpoint.protocol().family() != AF_INET6) return std::nullopt;
  asio::ip::tcp::endpoint tcp;
  std::memcpy(tcp.data(), endpoint.data(), endpoint.size());
  return tcp;
}

std::string address_text(const Protocol::endpoint& endpoint) {
  const auto tcp = as_tcp(endpoint);
  if (!tcp) return "local";
  const std::string host = tcp->address().to_string();
  return fmt::format("{}:{}", tcp->address().is_v6() ? "[" + host + "]" : host, tcp->port());
}

std::string url_of(const Protocol::endpoint& endpoint, bool tls) {
  if (as_tcp(endpoint)) return (tls ? "https://" : "http://") + address_text(endpoint);
  asio::local::stream_protocol::endpoint local;
  std::memcpy(local.data(), endpoint.data(), endpoint.size());
  local.resize(endpoint.size());
  return "unix:" + local.path();
}

Protocol::endpoint tcp_endpoint(asio::io_context& io, const ServerOptions& options) {
  if (options.port < 0 || options.port > 65535) fail_usage("--port {} is not between 0 and 65535", options.port);
  ErrorCode error;
  const auto found =
      asio::ip::tcp::resolver(io).resolve(options.host.empty() ? "0.0.0.0" : options.host, std::to_string(options.port),
                                          asio::ip::resolver_base::passive, error);
  if (error || found.empty()) {
    fail("--host {} is not an address of this machine: {}", printable(options.host), error.message());
  }
  // "localhost" is reached as 127.0.0.1 by more clients than as ::1.
  for (const auto& entry : found) {
    if (entry.endpoint().address().is_v4()) return entry.endpoint();
  }
  return found.begin()->endpoint();
}

Protocol::endpoint unix_endpoint(asio::io_context& io, const std::string& path) {
  if (path.size() >= sizeof(sockaddr_un::sun_path)) {
    fail_usage("--uds {} is too long for a socket's path", printable(path));
  }
  const Protocol::endpoint endpoint = asio::local::stream_protocol::endpoint(path);
  // A server that was killed leaves its socket behind.
  if (std::error_code ignored; std::filesystem::is_socket(path, ignored)) {
    ErrorCode error;
    Socket(io.get_executor()).connect(endpoint, error);
    if (error == asio::error::connection_refused) std::filesystem::remove(path, ignored);
  }
  return endpoint;
}

void log_failure(const std::exception& error) {
  try {
    log_error("the server's loop goes on after this: {}", to_http_error(error).what());
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): there is no memory to say so either
  }
}

}  // namespace

struct Inbox {
  std::mutex mutex;
  asio::io_context* io = nullptr;
};

class EventLoop::Impl {
 public:
  explicit Impl(const ServerOptions& options)
      : tls_(read_tls_files(options)), shutdown_seconds_(options.shutdown_seconds) {
    const std::optional<InheritedSocket> inherited = inherited_socket();
    if (inherited) {
      acceptor_.assign(Protocol(inherited->family, 0), inherited->descriptor);
    } else {
      listen(options);
    }
    url_ = url_of(acceptor_.local_endpoint(), tls_ != nullptr);
    inbox_->io = &io_;
    context_ = {.post = poster(),
                .keep_alive_seconds = options.keep_alive_seconds,
                .client_timeout_seconds = options.client_timeout_seconds,
                .drain_grace_seconds = inherited ? kRestartGraceSeconds : 0,
                .transport_bytes = tls_ ? kTlsBytes : 0};
  }

  ~Impl() {
    close_inbox();
    if (std::error_code ignored; !socket_file_.empty()) std::filesystem::remove(socket_file_, ignored);
  }

  const std::string& url() const { return url_; }

  void run(HttpHandler& handler) {
    max_connections_ = make_room_for_connections(kMaxConnections);
    context_.handler = &handler;
    signals_.add(SIGINT);
    signals_.add(SIGTERM);
    await_signal();
    log_info("Serving on {}", url_);
    notify_ready();
    tick();
    while (!io_.stopped()) {
      try {
        io_.run();
      } catch (const std::exception& error) {
        log_failure(error);
      }
    }
    close_inbox();
    for (const auto& connection : connections_) connection->close();
    signals_.clear();
  }

  void stop() {
    if (phase_ != Phase::serving) return abandon();
    log_info("Shutting down; open requests have {} seconds to finish", shutdown_seconds_);
    notify_stopping();
    drain(Phase::draining, shutdown_seconds_);
  }

  std::function<void(Task)> poster() const {
    return [inbox = inbox_](Task task) {
      const std::scoped_lock lock(inbox->mutex);
      if (inbox->io != nullptr) asio::post(*inbox->io, std::move(task));
    };
  }

 private:
  enum class Phase : uint8_t { serving, failing, draining, abandoning };

  void listen(const ServerOptions& options) {
    const Protocol::endpoint endpoint =
        options.uds.empty() ? tcp_endpoint(io_, options) : unix_endpoint(io_, options.uds);
    try {
      acceptor_.open(endpoint.protocol());
      acceptor_.set_option(asio::socket_base::reuse_address(true));
      acceptor_.bind(endpoint);
      acceptor_.listen(asio::socket_base::max_listen_connections);
    } catch (const boost::system::system_error& error) {
      fail("cannot listen on {}: {}. Choose another {}.",
           options.uds.empty() ? address_text(endpoint) : printable(options.uds), error.code().message(),
           options.uds.empty() ? "--port or --host" : "--uds");
    }
    socket_file_ = options.uds;
  }

  void close_inbox() {
    const std::scoped_lock lock(inbox_->mutex);
    inbox_->io = nullptr;
  }

  void await_signal() {
    signals_.async_wait([this](const ErrorCode& error, int /*signal*/) {
      if (error) return;
      await_signal();
      stop();
    });
  }

  void enter(Phase phase, double seconds) {
    phase_ = phase;
    phase_start_ = Clock::now();
    phase_seconds_ = seconds;
  }

  void drain(Phase phase, double seconds) {
    enter(phase, seconds);
    ErrorCode ignored;
    acceptor_.close(ignored);
    for (const auto& connection : connections_) connection->drain();
    stop_if_done();
  }

  void abandon() {
    if (phase_ == Phase::abandoning) return;
    context_.handler->abandon();
    drain(Phase::abandoning, kFlushSeconds);
  }

  size_t forget_closed() {
    return std::erase_if(connections_, [](const auto& connection) { return connection->is_closed(); });
  }

  void stop_if_done() {
    forget_closed();
    if (phase_ == Phase::serving) return;
    const bool late = seconds_between(phase_start_, Clock::now()) >= phase_seconds_;
    if (!late && (phase_ == Phase::failing || accepting_ || !connections_.empty())) return;
    if (phase_ == Phase::abandoning) return io_.stop();
    abandon();
  }

  void tick() {
    timer_.expires_after(kTick);
    timer_.async_wait([this](const ErrorCode& error) {
      if (!error) tick();
    });
    if (!context_.handler->tick()) {
      context_.handler->abandon();
      if (phase_ == Phase::serving) enter(Phase::failing, kFailingSeconds);
    }
    const Clock::time_point now = Clock::now();
    for (const auto& connection : connections_) connection->check_deadline(now);
    stop_if_done();
    accept();
  }

  // Clients that send nothing, or have no key, must not keep out the rest.
  bool make_room() {
    if (connections_.size() < max_connections_ || forget_closed() > 0) return true;
    const Clock::time_point now = Clock::now();
    const auto idlest =
        std::ranges::max_element(connections_, {}, [&](const auto& one) { return one->idle_seconds(now); });
    if ((*idlest)->idle_seconds(now) < kMinIdleSeconds) return false;
    (*idlest)->close();
    connections_.erase(idlest);
    return true;
  }

  // When connections, descriptors or memory run out, clients wait in the backlog until a later tick.
  void accept() {
    if (accepting_ || !acceptor_.is_open() || !make_room()) return;
    acceptor_.async_accept(io_.get_executor(), peer_, [this](const ErrorCode& error, Socket socket) {
      accepting_ = false;
      if (error && !acceptor_.is_open()) return stop_if_done();
      if (error) return report_accept_failure(error.message());
      try {
        connections_.push_back(Connection::start(transport_for(std::move(socket)), address_text(peer_), context_));
      } catch (const MemoryShortage& shortage) {
        return report_accept_failure(shortage.what());
      }
      if (!acceptor_.is_open()) connections_.back()->drain();
      accept();
    });
    accepting_ = true;
  }

  void report_accept_failure(const std::string& cause) {
    if (cause == last_accept_failure_) return;
    last_accept_failure_ = cause;
    log_warning("cannot accept a connection beside the {} that are open: {}", connections_.size(), cause);
  }

  std::unique_ptr<Transport> transport_for(Socket socket) {
    ErrorCode ignored;
    socket.set_option(asio::ip::tcp::no_delay(true), ignored);
    if (!tls_) return std::make_unique<StreamTransport<Socket>>(std::move(socket));
    auto transport = std::make_unique<StreamTransport<asio::ssl::stream<Socket>>>(std::move(socket), *tls_);
    SSL_set_accept_state(transport->stream().native_handle());
    return transport;
  }

  std::unique_ptr<asio::ssl::context> tls_;
  ConnectionContext context_;
  asio::io_context io_{1};
  std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
  asio::basic_socket_acceptor<Protocol, Executor> acceptor_{io_.get_executor()};
  Protocol::endpoint peer_;
  bool accepting_ = false;
  size_t max_connections_ = 0;
  std::string last_accept_failure_;
  asio::steady_timer timer_{io_};
  asio::signal_set signals_{io_};
  std::vector<std::shared_ptr<Connection>> connections_;
  std::string url_;
  std::string socket_file_;
  double shutdown_seconds_;
  Phase phase_ = Phase::serving;
  Clock::time_point phase_start_;
  double phase_seconds_ = 0;
};

EventLoop::EventLoop(const ServerOptions& options) : impl_(std::make_unique<Impl>(options)) {}

EventLoop::~EventLoop() = default;

std::string EventLoop::url() const { return impl_->url(); }

void EventLoop::run(HttpHandler& handler) { impl_->run(handler); }

void EventLoop::stop() {
  poster()([impl = impl_.get()] { impl->stop(); });
}

std::function<void(Task)> EventLoop::poster() const { return impl_->poster(); }

void check_tls_files(const ServerOptions& options) { read_tls_files(options); }

}  // namespace nibble
