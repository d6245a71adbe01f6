#include "cli/chat/interrupt.h"

#include <atomic>

namespace nibble {
namespace {

std::atomic<bool> interrupted = false;

}  // namespace

Interrupt::Interrupt(Waits waits) {
  interrupted = false;
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { interrupted = true; };
  action.sa_flags = waits == Waits::go_on ? SA_RESTART : 0;
  sigaction(SIGINT, &action, &earlier_);
}

Interrupt::~Interrupt() { sigaction(SIGINT, &earlier_, nullptr); }

bool Interrupt::came() { return interrupted; }

}  // namespace nibble
