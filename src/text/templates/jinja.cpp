#include "text/templates/jinja.h"

#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <nlohmann/json.hpp>
#include <vector>

#include "text/bridge.h"
#include "text/templates/python_builtins.h"
#include "text/templates/worker_process.h"

namespace nibble {
namespace {

bool call_python(BridgeBytes name, BridgeBytes arguments, BridgeSink sink) noexcept {
  try {
    const Json parsed = parse_json(bridge::view(arguments), "a value");
    sink.assign(sink.target, bridge::lend(to_json_text(call_builtin(bridge::view(name), parsed.at(0), parsed.at(1)))));
    return true;
  } catch (const std::bad_alloc&) {
    std::abort();  // as Rust does
  } catch (const std::exception& error) {
    sink.assign(sink.target, bridge::lend(fmt::format("{}: {}", bridge::view(name), error.what())));
    return false;
  }
}

std::string render_in_worker(std::string_view source, std::string_view variables) {
  const std::string names = to_json_text(builtin_names());
  const BridgePython python{bridge::lend(names), call_python};
  std::string text =
      bridge::call(variables.empty() ? "the chat template cannot be compiled" : "the chat template failed",
                   bridge_template_render, bridge::lend(source), bridge::lend(variables), &python);
  if (text.size() > kMaxRenderedBytes) fail("the chat template wrote more than {}", format_bytes(kMaxRenderedBytes));
  return text;
}

// Here and not in main, so that every program that renders templates can be its own worker.
[[gnu::constructor]] void become_worker_if_asked(int count, char** words) {
  if (count == 1) WorkerProcess::serve_if_worker(words[0], render_in_worker);
}

// One for each thread that has rendered at the same time.
class IdleWorkers {
 public:
  std::unique_ptr<WorkerProcess> take() {
    for (const std::lock_guard lock(mutex_); !idle_.empty(); idle_.pop_back()) {
      if (!idle_.back()->is_usable()) continue;
      std::unique_ptr<WorkerProcess> worker = std::move(idle_.back());
      idle_.pop_back();
      return worker;
    }
    return std::make_unique<WorkerProcess>();
  }

  void give_back(std::unique_ptr<WorkerProcess> worker) {
    if (!worker->is_usable()) return;
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(worker));
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<WorkerProcess>> idle_;
};

std::string run(std::string_view source, std::string_view variables, std::chrono::seconds processor_time) {
  // Never destroyed, since a thread may still be rendering when the program ends.
  static IdleWorkers& workers = *std::make_unique<IdleWorkers>().release();
  std::unique_ptr<WorkerProcess> worker = workers.take();
  try {
    std::string text = worker->run(source, variables, processor_time);
    workers.give_back(std::move(worker));
    return text;
  } catch (const WorkerDied& cause) {
    throw WorkerDied(fmt::format("the chat template {}", cause.what()));
  } catch (const Error&) {
    workers.give_back(std::move(worker));
    throw;
  }
}

}  // namespace

void check_jinja_syntax(std::string_view source) { run(source, "", kMaxRenderTime); }

std::string render_jinja(std::string_view source, const Json& variables, std::chrono::seconds processor_time) {
  return run(source, to_json_text(variables), processor_time);
}

}  // namespace nibble
