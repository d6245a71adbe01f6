#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "backend/cuda/costs.h"
#include "backend/cuda/gpu.h"
#include "backend/cuda/module.h"
#include "backend/cuda/storage.h"

namespace nibble::cuda {

// Several threads read pieces of the sources into pinned memory. Each piece is uploaded and repacked on the GPU while
// its thread reads the next. The memory for that is held until the loader is destroyed.
class MatrixLoader {
 public:
  MatrixLoader(Gpu& gpu, const Costs& costs, ThreadPool& pool, ForEach for_each);

  std::vector<std::unique_ptr<GpuMatrix>> load(std::span<const MatrixLoad> loads);

 private:
  struct Piece {
    size_t matrix = 0;
    int64_t first_row = 0;
    int64_t rows = 0;
  };

  // One thread's stream, and the two slots that it fills in turn.
  struct Lane {
    Stream stream;
    Launcher launcher;
    std::array<Event, 2> uploaded;
  };

  std::unique_ptr<GpuMatrix> describe(const MatrixLoad& load, std::byte* memory);
  RotationView describe(const Rotation& rotation);
  void send_all(std::span<const MatrixLoad> loads, std::span<const std::unique_ptr<GpuMatrix>> matrices);
  void send(size_t lane, size_t slot, const MatrixSource& source, const GpuMatrix& matrix, const Piece& piece);
  void make_slots(int64_t bytes);

  // Equal values get one address, which is how siblings are seen to agree.
  template <class T>
  const T* upload_once(std::span<const T> values);

  Gpu& gpu_;
  const Costs& costs_;
  ThreadPool& pool_;
  ForEach for_each_;
  std::unordered_map<std::string, const void*> uploaded_;
  std::vector<Lane> lanes_;
  int64_t slot_bytes_ = 0;
  PinnedBytes pinned_slots_;
  DeviceBytes device_slots_;
};

}  // namespace nibble::cuda
