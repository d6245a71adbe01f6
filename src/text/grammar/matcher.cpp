#include "text/grammar/matcher.h"

#include <pthread.h>

#include <algorithm>
#include <ctime>
#include <future>
#include <limits>
#include <utility>

#include "text/bridge.h"

namespace nibble {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();
constexpr std::string_view kFollowing = "the output's grammar cannot be followed";

TimeQuota::Duration thread_time() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

[[noreturn]] void fail_for_memory(const MemoryQuota& full) {
  if (full.is_root()) {
    fail("the grammars of all open requests have reached their limit of {}. Try again later",
         format_bytes(full.limit()));
  }
  fail("the schema or grammar needs more than {} of memory over the request's choices. Simplify it, or lower 'n'",
       format_bytes(full.limit()));
}

// Watches one call of the bridge.
class Meter {
 public:
  Meter(MemoryQuota& memory, TimeQuota& time) : memory_(memory), time_(time) {}

  template <class Call>
  void run(const Call& call) {
    check();
    try {
      call(BridgeMeter{this,
                       [](void* self, ptrdiff_t bytes) noexcept { return static_cast<Meter*>(self)->charge(bytes); }});
    } catch (const std::exception&) {
      check();  // the bridge cannot tell a refusal from a lack of memory
      throw;
    }
    check();
  }

 private:
  bool charge(int64_t bytes) {
    constexpr int kAllocationsPerReading = 256;  // of the clock, which is a system call
    if (bytes > 0 && (late_ || (++allocations_ % kAllocationsPerReading == 0 && !has_time()))) return false;
    full_ = memory_.take(bytes);
    return full_ == nullptr;
  }

  bool has_time() {
    const TimeQuota::Duration now = thread_time();
    time_.spend(now - std::exchange(last_reading_, now));
    late_ = late_ || time_.left().count() <= 0;
    return !late_;
  }

  void check() {
    if (full_ != nullptr) fail_for_memory(*full_);
    if (!has_time()) fail("the schema or grammar takes too long to follow. Make it simpler or less ambiguous");
  }

  MemoryQuota& memory_;
  TimeQuota& time_;
  TimeQuota::Duration last_reading_ = thread_time();
  int64_t allocations_ = 0;
  const MemoryQuota* full_ = nullptr;
  bool late_ = false;
};

// The compiler recurses, and an overflow cannot be caught. It goes at most one level deeper for each rule, group and
// schema, and a smaller one for each property. Strings are not told from the rest, which only errs on the safe side.
int64_t stack_bytes_for(std::string_view grammars) {
  constexpr int64_t kBase = 2 << 20;
  constexpr int64_t kPerLevel = 8 << 10;  // twice the largest that was measured
  constexpr int64_t kPerProperty = 512;
  int64_t bytes = kBase;
  char previous = 0;
  for (const char c : grammars) {
    if (c == '(' || c == '[' || c == '{' || c == '~' || (c == ':' && previous != '"')) bytes += kPerLevel;
    if (c == ',') bytes += kPerProperty;
    previous = c;
  }
  return bytes;
}

// std::thread cannot be given a size.
void run_with_stack(int64_t bytes, std::packaged_task<void()> task) {
  const auto start = [](void* given) -> void* {
    (*static_cast<std::packaged_task<void()>*>(given))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, bytes);
  pthread_t thread{};
  const int status = pthread_create(&thread, &attributes, start, &task);
  pthread_attr_destroy(&attributes);
  if (status != 0) fail("there is no room for a thread with a stack of {} to compile the grammar", format_bytes(bytes));
  pthread_join(thread, nullptr);
  task.get_future().get();
}

}  // namespace

MemoryQuota::~MemoryQuota() {
  if (parent_) parent_->take(-used_);
}

const MemoryQuota* MemoryQuota::take(int64_t bytes) {
  const bool fits = (used_ += bytes) <= limit_ || bytes <= 0;
  const MemoryQuota* full = fits ? nullptr : this;
  if (fits && parent_) full = parent_->take(bytes);
  if (full != nullptr) used_ -= bytes;
  return full;
}

Matcher::Matcher(const BridgeVocabulary* vocabulary, std::string_view grammars, std::shared_ptr<MemoryQuota> memory,
                 TimeQuota& time)
    : memory_(kUnlimited, memory) {
  MemoryQuota stack(kUnlimited, std::move(memory));
  if (const MemoryQuota* full = stack.take(stack_bytes_for(grammars))) fail_for_memory(*full);
  const auto compile = [&](BridgeMeter meter) {
    handle_ = bridge::create("the schema or grammar is not usable", bridge_matcher_free, bridge_matcher_new, vocabulary,
                             bridge::lend(grammars), meter);
  };
  run_with_stack(stack.used(), std::packaged_task<void()>([&] { Meter(memory_, time).run(compile); }));
}

// A call that fails in mid-copy would poison the original's lock, so the room is taken first and the call let through.
Matcher::Matcher(const Matcher& original, std::shared_ptr<MemoryQuota> memory, TimeQuota& time)
    : memory_(kUnlimited, std::move(memory)) {
  const int64_t most = original.bytes();
  if (const MemoryQuota* full = memory_.take(most)) fail_for_memory(*full);
  int64_t copied = 0;
  const auto count = [](void* total, ptrdiff_t bytes) noexcept {
    *static_cast<int64_t*>(total) += bytes;
    return true;
  };
  Meter(memory_, time).run([&](BridgeMeter /*meter*/) {
    try {
      handle_ = bridge::create(kFollowing, bridge_matcher_free, bridge_matcher_clone, original.handle_.get(),
                               BridgeMeter{&copied, count});
    } catch (const std::exception&) {
      original.poisoned_ = true;
      throw;
    }
  });
  memory_.take(copied - most);
}

std::vector<uint32_t> Matcher::advance(std::span<const int32_t> tokens, TimeQuota& time) {
  std::string mask;
  Meter(memory_, time).run([&](BridgeMeter meter) {
    mask = bridge::call(kFollowing, bridge_matcher_advance, handle_.get(), BridgeTokenIds{tokens.data(), tokens.size()},
                        meter);
  });
  return bridge::words<uint32_t>(mask);
}

}  // namespace nibble
