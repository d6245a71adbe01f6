#pragma once

#include <filesystem>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/repository.h"

namespace nibble::hub {

// Puts what serving needs into the cache's snapshot of the repository's commit. Blobs are resumed and verified.
void download_model(const Repository& repository, const ModelCache& cache);
void download_companions(const Repository& repository, const ModelCache& cache);

// Likewise for the configs, the tokenizer and the templates alone.
void download_text(const Repository& repository, const ModelCache& cache);

// Fills `folder` with the configs, and with each shard as a sparse file that holds only its header.
void download_headers(const Repository& repository, const std::filesystem::path& folder);

// The same two, for a PEFT adapter.
void download_adapter(const Repository& repository, const ModelCache& cache);
void download_adapter_headers(const Repository& repository, const std::filesystem::path& folder);

}  // namespace nibble::hub
