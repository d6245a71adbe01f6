#include "server/http/connection.h"

#include <algorithm>
#include <array>
#include <boost/beast/core/buffers_range.hpp>
#include <boost/beast/http/chunk_encode.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/serializer.hpp>
#include <boost/beast/http/string_body.hpp>
#include <utility>

#include "base/strings.h"

namespace nibble {
namespace {

namespace http = boost::beast::http;

constexpr double kMinBytesPerSecond = 16 << 10;
constexpr double kLingerSeconds = 5;

std::string to_string(boost::beast::string_view text) { return {text.data(), text.size()}; }

using Response = http::response<http::string_body>;

// A header may repeat what a client sent.
std::string visible_ascii(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

// Gives how many bytes that was.
size_t append_buffers(const auto& buffers, std::string& bytes) {
  const size_t before = bytes.size();
  for (const auto buffer : boost::beast::buffers_range_ref(buffers)) {
    bytes.append(static_cast<const char*>(buffer.data()), buffer.size());
  }
  return bytes.size() - before;
}

void serialize(const Response& response, bool with_body, std::string& bytes) {
  http::response_serializer<http::string_body> serializer(response);
  serializer.split(!with_body);
  boost::system::error_code error;
  while (!error && !(with_body ? serializer.is_done() : serializer.is_header_done())) {
    size_t size = 0;
    serializer.next(error, [&](auto& /*error*/, const auto& buffers) { size = append_buffers(buffers, bytes); });
    if (size > 0) serializer.consume(size);
  }
}

class CountedBody {
 public:
  explicit CountedBody(std::shared_ptr<std::atomic<size_t>> total) : total_(std::move(total)) {}
  ~CountedBody() { *total_ -= counted_; }
  CountedBody(const CountedBody&) = delete;
  CountedBody& operator=(const CountedBody&) = delete;

  // False if all bodies together are now too large.
  bool grow_to(size_t size) {
    const size_t more = size - std::exchange(counted_, size);
    return more == 0 || (*total_ += more) <= kMaxBufferedBodyBytes;
  }

  std::string text;

 private:
  std::shared_ptr<std::atomic<size_t>> total_;
  size_t counted_ = 0;
};

class HttpConnection final : public Connection, public Exchange, public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(std::unique_ptr<Transport> transport, std::string peer, const ConnectionContext& context)
      : transport_(std::move(transport)), peer_(std::move(peer)), context_(context) {}

  // A read is pending even while we answer, so that a client's going is seen at once.
  void read() {
    if (reading_ || state_ == State::closed || input_.size() > kMaxHeaderBytes) return;
    reading_ = true;
    transport_->read_some(buffer_, [self = shared_from_this()](size_t size) {
      self->reading_ = false;
      if (size == 0) return self->close();
      if (!self->discards_input_) self->input_.append(self->buffer_.data(), size);
      self->parse();
    });
  }

  void check_deadline(Clock::time_point now) override {
    const double elapsed = seconds_between(since_, now);
    const double patience = context_.client_timeout_seconds;
    const bool write_stalled = !writing_.empty() && seconds_between(last_write_, now) > patience;
    if (write_stalled || (state_ == State::idle && elapsed > (used_ ? context_.keep_alive_seconds : patience)) ||
        (state_ == State::lingering && elapsed > kLingerSeconds)) {
      close();
    } else if (state_ == State::receiving && elapsed > patience + body_size() / kMinBytesPerSecond) {
      reject(error_response({408, "the request took too long to arrive"}));
    }
  }

  void drain() override {
    draining_ = true;
    if (state_ == State::idle || state_ == State::lingering) close();
  }

  void close() override {
    if (std::exchange(state_, State::closed) == State::closed) return;
    transport_->close();
    if (on_abort_) context_.post(std::exchange(on_abort_, nullptr));
  }

  bool is_closed() const override { return state_ == State::closed; }
  bool is_open() const override { return !is_closed(); }
  void on_abort(Task task) override { on_abort_ = std::move(task); }

  void respond(HttpResponse response) override {
    if (state_ != State::answering) return;
    Response message = begin_response(response.status, response.content_type);
    if (response.status == 401) message.set(http::field::www_authenticate, "Bearer");
    if (response.status == 429) message.set(http::field::retry_after, "1");
    message.content_length(response.body.size());
    message.body() = std::move(response.body);
    serialize(message, request_.method != "HEAD", output_);
    complete();
  }

  void fail(const HttpError& error) override { respond(error_response(error)); }

  void begin_stream() override {
    if (state_ != State::answering) return;
    keep_alive_ = keep_alive_ && chunks_;
    Response message = begin_response(200, "text/event-stream; charset=utf-8");
    message.set(http::field::cache_control, "no-cache");
    message.set("X-Accel-Buffering", "no");
    message.chunked(chunks_);
    serialize(message, false, output_);
    write();
  }

  void send(std::string_view events) override {
    if (state_ != State::answering || events.empty()) return;
    if (output_.size() > kMaxUnsentStreamBytes) return close();
    if (chunks_) {
      append_buffers(http::make_chunk(boost::asio::const_buffer(events.data(), events.size())), output_);
    } else {
      output_ += events;
    }
    write();
  }

  void end_stream() override {
    if (state_ != State::answering) return;
    if (chunks_) append_buffers(http::make_chunk_last(), output_);
    complete();
  }

 private:
  enum class State : uint8_t { idle, receiving, answering, flushing, lingering, closed };

  void enter(State state) {
    state_ = state;
    since_ = Clock::now();
  }

  double body_size() const { return static_cast<double>(parser_->get().body().size()); }

  void begin_request() {
    enter(State::receiving);
    request_ = {.peer = peer_, .arrival = since_};
    head_size_ = 0;
    parser_.emplace();
    parser_->header_limit(2 * kMaxHeaderBytes);
    parser_->body_limit(kMaxBodyBytes);
    body_ = std::make_shared<CountedBody>(context_.buffered_body_bytes);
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
    if (!body_->grow_to(parser_->get().body().size())) {
      throw HttpError(429, "too many large requests are arriving; try again shortly");
    }

    if (in_head && parser_->is_header_done()) read_head();
    if (state_ == State::receiving && parser_->is_done()) dispatch();
    return used > 0;
  }

  void read_head() {
    const auto& message = parser_->get();
    request_.method = to_string(message.method_string());
    request_.path = to_string(message.target().substr(0, message.target().find('?')));
    for (const auto& field : message) {
      request_.headers.emplace_back(lower_case(to_string(field.name_string())), to_string(field.value()));
    }
    keep_alive_ = message.keep_alive();
    chunks_ = message.version() > 10;

    if (std::optional<HttpResponse> response = context_.handler->screen(request_)) return reject(std::move(*response));
    if (const auto coding = request_.header("transfer-encoding");
        !coding.empty() && lower_case(std::string(coding)) != "chunked") {
      throw HttpError(400, "the only Transfer-Encoding supported is chunked");
    }
    if (chunks_ && !parser_->is_done() && lower_case(std::string(request_.header("expect"))) == "100-continue") {
      serialize(Response(http::status::continue_, 11), false, output_);
      write();
    }
  }

  void dispatch() {
    enter(State::answering);
    body_->text = std::move(parser_->get().body());
    HttpBody body(body_, &body_->text);
    body_.reset();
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
    body_.reset();
    enter(State::answering);
    respond(std::move(response));
  }

  HttpResponse error_response(const HttpError& error) const {
    return {error.status(), context_.handler->error_body(request_, error)};
  }

  Response begin_response(int status, const std::string& content_type) {
    keep_alive_ = keep_alive_ && !draining_;
    Response message(http::int_to_status(status), 11);
    message.set(http::field::content_type, content_type);
    message.set(http::field::connection, keep_alive_ ? "keep-alive" : "close");
    for (const auto& [name, value] : request_.reply_headers) message.insert(name, visible_ascii(value));
    context_.handler->answered(request_, status);
    return message;
  }

  void complete() {
    on_abort_ = nullptr;
    enter(State::flushing);
    write();
  }

  void write() {
    if (!writing_.empty()) return;
    if (output_.empty()) {
      if (state_ == State::flushing) finish_request();
      return;
    }
    writing_ = std::exchange(output_, {});
    write_from(0);
  }

  void write_from(size_t offset) {
    last_write_ = Clock::now();
    transport_->write_some(std::span(writing_).subspan(offset), [self = shared_from_this(), offset](size_t size) {
      if (size == 0 || self->is_closed()) return self->close();
      if (offset + size < self->writing_.size()) return self->write_from(offset + size);
      std::string().swap(self->writing_);
      self->write();
    });
  }

  void finish_request() {
    used_ = true;
    if (discards_input_ && !draining_) {
      // Closing with unread input would reset the connection, and the client might never see the response.
      enter(State::lingering);
      transport_->end_output();
      read();
    } else if (!keep_alive_ || draining_) {
      close();
    } else {
      enter(State::idle);
      // Through the loop, since the handler may still be on the stack.
      context_.post([self = shared_from_this()] { self->parse(); });
    }
  }

  std::unique_ptr<Transport> transport_;
  std::string peer_;
  const ConnectionContext& context_;
  State state_ = State::idle;
  Clock::time_point since_ = Clock::now();
  bool used_ = false;
  bool draining_ = false;

  std::array<char, 16 << 10> buffer_;
  std::string input_;
  bool reading_ = false;
  bool discards_input_ = false;
  std::optional<http::request_parser<http::string_body>> parser_;
  size_t head_size_ = 0;
  std::shared_ptr<CountedBody> body_;
  HttpRequest request_;
  bool keep_alive_ = false;
  bool chunks_ = true;
  Task on_abort_;

  std::string output_;   // waits for the write in progress
  std::string writing_;  // is that write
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
