#pragma once

#include "cli/flags/options.h"

// Each returns the program's exit status, or throws an Error.
namespace nibble {

int serve(const Options& options);
int run(const Options& options);
int check(const Options& options);
int self_test(const Options& options);
int compare(const Options& given);
int bench(const Options& options);
int write_checkpoint(const Options& options);  // quantize and convert
int list_models(const Options& options);
int pull(const Options& options);
int remove_models(const Options& options);

// Unless the user chose otherwise, asks for just the context and the batch that the measurements need.
void size_for_bench(Options& options);

}  // namespace nibble
