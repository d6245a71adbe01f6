#include "server/http/connection.h"

#include <algorithm>
#include <array>
#include <boost/beast/core/buffers_range.hpp>
#include <boost/beast/http/chunk_encode.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/serializer.hpp>
#include <utility>

#include "base/strings.h"

namespace nibble {
namespace {

namespace http = boost::beast::http;

constexpr double kMinBytesPerSecond = 16 << 10;
constexpr double kLingerSeconds = 5;
constexpr size_t kMaxCopiedBodyBytes = size_t{4} << 10;  // a response this short goes in one write with its head
constexpr size_t kBytesPerHeader = 256;
constexpr std::string_view kClientLeft = "the client disconnected";
constexpr std::string_view kNoMemory = "the server had no memory to go on, and closed the connection";

std::string to_string(boost::beast::string_view text) { return {text.data(), text.size()}; }

using Response = http::response<http::empty_body>;

// A header may repeat what a client sent.
std::string visible_ascii(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

// Gives how many bytes that was.
size_t append_buffers(const auto& buffers, LeasedText& bytes) {
  const size_t before = bytes.size();
  for (const auto buffer : boost::beast::buffers_range_ref(buffers)) {
    bytes += std::string_view(static_cast<const char*>(buffer.data()), buffer.size());
  }
  return bytes.size() - before;
}

void serialize_head(const Response& response, LeasedText& bytes) {
  http::response_serializer<http::empty_body> serializer(response);
  serializer.split(true);
  boost::system::error_code error;
  while (!error && !serializer.is_header_done()) {
    size_t size = 0;
    serializer.next(error, [&](auto& /*error*/, const auto& buffers) { size = append_buffers(buffers, bytes); });
    if (size > 0) serializer.consume(size);
  }
}

// Beast's own bodies allocate all that a header announces, before any of it has come.
// NOLINTBEGIN(readability-identifier-naming): Beast's Body concept
struct LeasedBody {
  using value_type = LeasedText;

  struct reader {
    reader(const auto& /*head*/, LeasedText& text) : body(text) {}

    static void init(const auto& /*length*/, boost::system::error_code& error) { error = {}; }
    static void finish(boost::system::error_code& error) { error = {}; }
    size_t put(const auto& buffers, boost::system::error_code& error) {
      error = {};
      return append_buffers(buffers, body);
    }

    LeasedText& body;
  };
};
// NOLINTEND(readability-identifier-naming)

class HttpConnection final : public Connection, public Exchange, public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(std::unique_ptr<Transport> transport, std::string peer, const ConnectionContext& context)
      : transport_(std::move(transport)), peer_(std::move(peer)), context_(context) {
    lease_memory();
  }

  // A read is pending even while we answer, so that a client's going is seen at once.
  void read() {
    if (reading_ || state_ == State::closed || input_.size() > kMaxHeaderBytes) return;
    reading_ = true;
    transport_->read_some(buffer_, [self = shared_from_this()](size_t size) {
      self->reading_ = false;
      if (size == 0) return self->close_because(kClientLeft);
      self->close_on_failure([&] {
        if (!self->discards_input_) self->input_.append(self->buffer_.data(), size);
        self->parse();
      });
    });
  }

  void check_deadline(Clock::time_point now) override {
    const double elapsed = seconds_between(since_, now);
    const double patience = context_.client_timeout_seconds;
    const bool write_stalled = !writing_.empty() && seconds_between(last_write_, now) > patience;
    const double idle_limit = draining_ ? context_.drain_grace_seconds : used_ ? context_.keep_alive_seconds : patience;
    if (*gone_) {
      close_because(kNoMemory);
    } else if (write_stalled) {
      close_because("the client stopped reading");
    } else if ((state_ == State::idle && elapsed > idle_limit) ||
               (state_ == State::lingering && elapsed > kLingerSeconds)) {
      close();
    } else if (state_ == State::receiving && elapsed > patience + body_size() / kMinBytesPerSecond) {
      close_on_failure([&] { reject(error_response({408, "the request took too long to arrive"})); });
    }
  }

  void drain() override {
    draining_ = true;
    if ((state_ == State::idle && !waits_for_next_request()) || state_ == State::lingering) close();
  }

  void close() override { close_because("the server closed the connection"); }

  bool is_closed() const override { return state_ == State::closed; }

  double idle_seconds(Clock::time_point now) const override {
    return admitted_ ? 0 : seconds_between(last_admitted_, now);
  }

  Outcome& outcome() override { return outcome_; }
  const GoneFlag& gone() const override { return gone_; }
  void on_abort(Task task) override { on_abort_ = std::move(task); }

  void respond(HttpResponse response) override {
    if (!response.reason.empty()) outcome_.reason = std::move(response.reason);
    if (!is_answering()) return;
    const size_t length = response.body.size();
    if (request_.method == "HEAD") response.body.clear();
    try {
      if (response.body.size() > kMaxCopiedBodyBytes) long_body_ = LeasedText(std::exchange(response.body, {}));
    } catch (const MemoryShortage& shortage) {
      return fail(to_http_error(shortage));
    }
    close_on_failure([&] {
      Response message = begin_response(response.status, response.content_type);
      if (response.status == 401) message.set(http::field::www_authenticate, "Bearer");
      if (response.status == 429) message.set(http::field::retry_after, "1");
      for (const auto& [name, value] : response.headers) message.insert(name, value);
      message.content_length(length);
      serialize_head(message, output_);
      output_ += response.body;
      complete();
    });
  }

  void fail(const HttpError& error) override { respond(error_response(error)); }

  void begin_stream() override {
    if (!is_answering()) return;
    close_on_failure([&] {
      keep_alive_ = keep_alive_ && chunks_;
      Response message = begin_response(200, "text/event-stream; charset=utf-8");
      message.set(http::field::cache_control, "no-cache");
      message.set("X-Accel-Buffering", "no");
      message.chunked(chunks_);
      serialize_head(message, output_);
      write();
    });
  }

  void send(std::string_view events) override {
    if (!is_answering() || events.empty()) return;
    if (output_.size() > kMaxUnsentStreamBytes) return close_because("the client fell too far behind");
    close_on_failure([&] {
      if (chunks_) {
        append_buffers(http::make_chunk(boost::asio::const_buffer(events.data(), events.size())), output_);
      } else {
        output_ += events;
      }
      write();
    });
  }

  void end_stream() override {
    if (!is_answering()) return;
    close_on_failure([&] {
      if (chunks_) append_buffers(http::make_chunk_last(), output_);
      complete();
    });
  }

 private:
  enum class State : uint8_t { idle, receiving, answering, flushing, lingering, closed };

  bool is_answering() const { return state_ == State::answering && !*gone_; }

  bool waits_for_next_request() const { return !draining_ || context_.drain_grace_seconds > 0; }

  void close_because(std::string_view reason) {
    if (is_closed()) return;
    *gone_ = true;
    transport_->close();
    if (on_abort_) context_.post(on_abort_);
    const bool abandoned = (state_ == State::receiving || state_ == State::answering) && !request_.method.empty();
    // Last, so that a later tick tries again if there was no memory for the above.
    state_ = State::closed;
    on_abort_ = nullptr;
    if (!abandoned) return;
    outcome_.status = kAbandoned;
    report(reason);
  }

  void report(std::string_view reason = "") {
    try {
      if (!reason.empty()) outcome_.reason = reason;
      context_.handler->finished(request_, outcome_);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a line of the log is not worth a response
    }
  }

  // Without memory, not even an error can follow what has been sent.
  void close_on_failure(const auto& action) {
    try {
      action();
    } catch (const std::exception&) {
      close_because(kNoMemory);
    }
  }

  // The parser, the request and a worker each have a copy of the head.
  void lease_memory() {
    memory_.resize(sizeof(*this) + context_.transport_bytes + input_.capacity() + 3 * head_size_ +
                   request_.headers.size() * kBytesPerHeader);
  }

  void enter(State state) {
    state_ = state;
    since_ = Clock::now();
  }

  double body_size() const { return static_cast<double>(parser_->get().body().size()); }

  void begin_request() {
    enter(State::receiving);
    request_ = {.peer = peer_, .arrival = since_};
    outcome_ = {};
    head_size_ = 0;
    parser_.emplace();
    parser_->header_limit(2 * kMaxHeaderBytes);
    parser_->body_limit(kMaxBodyBytes);
  }

  void parse() {
    // Some clients put a blank line after a body.
    if (state_ == State::idle) input_.erase(0, input_.find_first_not_of("\r\n"));
    if (state_ == State::idle && !input_.empty()) begin_request();
    try {
      while (state_ == State::receiving && parse_some()) {
      }
    } catch (const std::exception& error) {
      reject(error_response(to_http_error(error)));
    }
    lease_memory();
    read();
  }

  bool parse_some() {
    if (input_.empty()) return false;
    const bool in_head = !parser_->is_header_done();
    boost::system::error_code error;
    const size_t used = parser_->put(boost::asio::buffer(input_), error);
    input_.erase(0, used);
    const bool needs_more = error == http::error::need_more;
    if (in_head) head_size_ += used;
    if ((in_head ? head_size_ : 0) + (needs_more ? input_.size() : 0) > kMaxHeaderBytes) {
      throw HttpError(431, fmt::format("the request's headers are larger than {}", format_bytes(kMaxHeaderBytes)));
    }
    if (error == http::error::body_limit) {
      throw HttpError(413, fmt::format("the request's body is larger than {}", format_bytes(kMaxBodyBytes)));
    }
    if (error && !needs_more) throw HttpError(400, "the request is not valid HTTP: " + error.message());

    if (in_head && parser_->is_header_done()) read_head();
    if (state_ == State::receiving && parser_->is_done()) dispatch();
    return used > 0;
  }

  void read_head() {
    const auto& message = parser_->get();
    request_.method = to_string(message.method_string());
    request_.path = to_string(message.target().substr(0, message.target().find('?')));
    for (const auto& field : message) {
      if (request_.headers.size() == kMaxHeaders) {
        throw HttpError(431, fmt::format("the request has more than {} headers", kMaxHeaders));
      }
      request_.headers.emplace_back(lower_case(to_string(field.name_string())), to_string(field.value()));
    }
    keep_alive_ = message.keep_alive();
    chunks_ = message.version() > 10;

    if (std::optional<HttpResponse> response = context_.handler->screen(request_)) return reject(std::move(*response));
    admitted_ = true;
    if (const auto coding = request_.header("transfer-encoding");
        !coding.empty() && lower_case(std::string(coding)) != "chunked") {
      throw HttpError(400, "the only Transfer-Encoding supported is chunked");
    }
    if (chunks_ && !parser_->is_done() && lower_case(std::string(request_.header("expect"))) == "100-continue") {
      serialize_head(Response(http::status::continue_, 11), output_);
      write();
    }
  }

  void dispatch() {
    enter(State::answering);
    HttpBody body = std::make_shared<LeasedText>(std::move(parser_->get().body()));
    context_.handler->handle(request_, std::move(body), shared_from_this());
  }

  // Answers without reading the rest of the request.
  void reject(HttpResponse response) {
    if (state_ != State::receiving && state_ != State::answering) return;
    if (!parser_->is_done() || request_.method.empty()) {
      discards_input_ = true;
      keep_alive_ = false;
      input_.clear();
    }
    parser_.emplace();
    enter(State::answering);
    respond(std::move(response));
  }

  HttpResponse error_response(const HttpError& error) {
    return {.status = error.status(), .body = context_.handler->error_body(request_, error), .reason = error.what()};
  }

  Response begin_response(int status, const std::string& content_type) {
    keep_alive_ = keep_alive_ && !draining_;
    Response message(http::int_to_status(status), 11);
    message.set(http::field::content_type, content_type);
    message.set(http::field::connection, keep_alive_ ? "keep-alive" : "close");
    for (const auto& [name, value] : request_.reply_headers) message.insert(name, visible_ascii(value));
    outcome_.status = status;
    return message;
  }

  void complete() {
    on_abort_ = nullptr;
    enter(State::flushing);
    report();
    write();
  }

  void write() {
    if (!writing_.empty()) return;
    std::swap(writing_, output_.empty() ? long_body_ : output_);
    if (!writing_.empty()) return write_from(0);
    if (state_ == State::flushing) finish_request();
  }

  void write_from(size_t offset) {
    last_write_ = Clock::now();
    const std::span<const char> rest = std::span(writing_.text()).subspan(offset);
    transport_->write_some(rest, [self = shared_from_this(), offset](size_t size) {
      if (size == 0 || self->is_closed()) return self->close_because(kClientLeft);
      self->close_on_failure([&] {
        if (offset + size < self->writing_.size()) return self->write_from(offset + size);
        self->writing_.take();
        self->write();
      });
    });
  }

  void finish_request() {
    used_ = true;
    if (std::exchange(admitted_, false)) last_admitted_ = Clock::now();
    if (discards_input_ && !draining_) {
      // Closing with unread input would reset the connection, and the client might never see the response.
      enter(State::lingering);
      transport_->end_output();
      read();
    } else if (!keep_alive_ || !waits_for_next_request()) {
      close();
    } else {
      enter(State::idle);
      // Through the loop, since the handler may still be on the stack.
      context_.post([self = shared_from_this()] { self->close_on_failure([&] { self->parse(); }); });
    }
  }

  std::unique_ptr<Transport> transport_;
  std::string peer_;
  const ConnectionContext& context_;
  State state_ = State::idle;
  Clock::time_point since_ = Clock::now();
  bool used_ = false;
  bool draining_ = false;
  bool admitted_ = false;  // the request in progress has passed the handler's screen
  Clock::time_point last_admitted_ = since_;
  GoneFlag gone_ = std::make_shared<std::atomic<bool>>(false);
  MemoryLease memory_;

  std::array<char, 16 << 10> buffer_;
  std::string input_;
  bool reading_ = false;
  bool discards_input_ = false;
  std::optional<http::request_parser<LeasedBody>> parser_;
  size_t head_size_ = 0;
  HttpRequest request_;
  Outcome outcome_;
  bool keep_alive_ = false;
  bool chunks_ = true;
  Task on_abort_;

  LeasedText writing_;
  LeasedText output_;     // waits for that write
  LeasedText long_body_;  // follows it, without being copied
  Clock::time_point last_write_;
};

}  // namespace

std::shared_ptr<Connection> Connection::start(std::unique_ptr<Transport> transport, std::string peer,
                                              const ConnectionContext& context) {
  auto connection = std::make_shared<HttpConnection>(std::move(transport), std::move(peer), context);
  connection->read();
  return connection;
}

}  // namespace nibble
