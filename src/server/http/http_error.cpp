#include "server/http/http_error.h"

#include <new>

#include "base/requests/memory_budget.h"

namespace nibble {
namespace {

constexpr size_t kIdleBytes = size_t{256} << 10;  // even an idle server has connections

HttpError refuse_for_memory(size_t needed) {
  const size_t most = largest_lease() - kIdleBytes;
  if (needed <= most) return {429, "other requests hold the memory that this one needs; try again shortly"};
  return {413, fmt::format("the request may need {} of memory, and this server can spare {} for one. Send less, ask "
                           "for less, or give the server more memory",
                           format_bytes(static_cast<int64_t>(needed)), format_bytes(static_cast<int64_t>(most)))};
}

}  // namespace

HttpError to_http_error(const std::exception& error, size_t leased_bytes) {
  if (const auto* known = dynamic_cast<const HttpError*>(&error)) return *known;
  if (const auto* overflow = dynamic_cast<const ContextOverflow*>(&error)) return HttpError(*overflow);
  if (const auto* refusal = dynamic_cast<const RequestError*>(&error)) return {400, error.what(), refusal->field()};
  if (dynamic_cast<const Error*>(&error) != nullptr) return {400, error.what()};
  if (const auto* shortage = dynamic_cast<const MemoryShortage*>(&error)) {
    return refuse_for_memory(leased_bytes + shortage->wanted());
  }
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return {503, "the server ran out of memory"};
  return {500, "internal error: " + printable(error.what())};
}

}  // namespace nibble
