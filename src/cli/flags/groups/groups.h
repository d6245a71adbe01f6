#pragma once

#include "cli/flags/flags.h"
#include "cli/flags/options.h"

// Each declares one group of flags, which write to the options that it is given.
namespace nibble {

// command_flags.cpp
void add_own_flags(Flags& flags, Options& options);
// For the commands that run no model. False for any other.
bool add_flags_without_model(Flags& flags, Options& options);
// Once all are declared, keeps to those that do something in this command.
void fit_help(Flags& flags, Command command);

// model_flags.cpp
void add_cache_folder_flag(Flags& flags, ModelLocation& location);
void add_hub_flags(Flags& flags, ModelLocation& location);
void add_source_flags(Flags& flags, ModelOptions& model);
void add_task_flags(Flags& flags, TaskOptions& task);
void add_text_flags(Flags& flags, TextOptions& text);

// device_flags.cpp
void add_device_flags(Flags& flags, ModelOptions& model);
void add_memory_flags(Flags& flags, ModelOptions& model);
// Once those have been read.
void settle_splits(Options& options);

// server_flags.cpp
void add_api_flags(Flags& flags, ApiOptions& api);
void add_server_flags(Flags& flags, ServerOptions& server);

// image_flags.cpp
void add_image_flags(Flags& flags, Options& options);

}  // namespace nibble
