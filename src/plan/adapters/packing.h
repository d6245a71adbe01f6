#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/os/thread_pool.h"
#include "plan/program/adapter_layout.h"

namespace nibble {

class Adapter;

// What one rank's slot holds of an adapter. A rank that has some of a matrix's rows has those of B, and one that has
// some of its columns has those of A.
std::vector<std::byte> pack_adapter(const Adapter& adapter, std::span<const ProgramMatrix> matrices,
                                    const AdapterLayout& layout, ThreadPool& pool);

}  // namespace nibble
