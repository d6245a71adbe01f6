#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/weight_files.h"

// Which of a repository's files serving needs.
namespace nibble::hub {

// Whether a relative path from elsewhere stays below the folder that it is joined to.
bool stays_inside(std::string_view path);

// Configs, chat templates and the index of the weights.
std::vector<std::string> config_files(const FileNames& available);

// The one that nibble would read, or empty.
std::string tokenizer_file(const FileNames& available);

// That one, or else the older files from which transformers can make it.
std::vector<std::string> vocabulary_files(const FileNames& available);

// What a copy of the model should keep besides: its licence and card, and the files of its processors and its code.
std::vector<std::string> companion_files(const FileNames& available);

// Configs, the vocabulary, and any safetensors.
std::vector<std::string> served_files(const FileNames& available);

// Throws, saying what `model` holds instead, unless there are a config.json and safetensors.
void require_servable(const std::string& model, const FileNames& available);

// The shards, all of them in `available`. If there is an index, it must be in `folder` by now.
std::vector<std::string> weight_files(const std::string& model, const FileNames& available,
                                      const std::filesystem::path& folder);

}  // namespace nibble::hub
