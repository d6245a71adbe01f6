#include <cstdlib>
#include <iostream>
#include <new>

#include "base/log/background_log.h"
#include "base/log/structured_log.h"
#include "base/os/topology.h"
#include "base/strings.h"
#include "cli/commands/commands.h"
#include "cli/commands/serve/server_process.h"
#include "cli/flags/completion.h"
#include "cli/startup.h"

namespace nibble {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

int dispatch(std::vector<std::string> arguments) {
  prepare_topology();
  std::optional<Options> options = parse_options(std::move(arguments));
  if (!options) return 0;
  if (options->command == Command::completion) {
    std::cout << completion_script(options->shell);
    return 0;
  }
  if (options->command == Command::pull) return pull(*options);
  if (options->command == Command::rm) return remove_models(*options);
  if (writes_checkpoint(options->command)) return write_checkpoint(*options);
  if (options->check.self_test) return self_test(*options);
  if (options->command == Command::serve) prepare_to_serve();
  if (!options->models.empty() && find_mpi_launch()) fail_usage("several models cannot be served under mpirun");
  if (options->models.empty()) settle_placement(options->model, options->command);
  for (Options& listed : options->models) settle_placement(listed.model, listed.command);
  if (options->command == Command::list) return list_models(*options);
  if (options->command == Command::bench) size_for_bench(*options);
  const std::optional<MpiLaunch> launch = find_mpi_launch();
  if (launch && launch->rank != 0) return options->command == Command::check ? 0 : follow(*options, *launch);
  if (options->command == Command::check) return check(*options);
  for (const std::string& note : options->notes) log_info("{}", note);
  switch (options->command) {
    case Command::run: return run(*options);
    case Command::compare: return compare(*options);
    case Command::bench: return bench(*options);
    default: return serve(*options);
  }
}

int report(std::string_view message, int status) {
  std::cout.flush();
  if (log_is_json()) {
    log_error("{}", message);
    flush_log();
    return status;
  }
  flush_log();
  std::string text = "nibble: ";
  for (const std::string& line : split(message, '\n')) text += printable(line, 2000) + '\n';
  std::cerr << text;
  return status;
}

}  // namespace
}  // namespace nibble

int main(int count, char** words) {
  try {
    const int status = nibble::dispatch({words + 1, words + count});
    if (!nibble::flush_log()) std::_Exit(status);
    return status;
  } catch (const nibble::UsageError& error) {
    return nibble::report(error.what(), nibble::kBadUsage);
  } catch (const std::bad_alloc&) {
    return nibble::report("out of memory. `nibble check` with the same flags says what the model needs",
                          nibble::kFailed);
  } catch (const std::exception& error) {
    return nibble::report(error.what(), nibble::kFailed);
  }
}
