#pragma once

#include <map>

#include "backend/vulkan/device/commands.h"
#include "backend/vulkan/executable.h"
#include "backend/vulkan/step_upload.h"

namespace nibble::vulkan {

// Delta nets and Mamba-2, a token at a time.
class Recurrent {
 public:
  Recurrent(const Device& device, const Program& program, const Storage& storage, const Place& mixer);

  void run(Commands& commands, const RecurrentOp& op, const UploadedStep& step) const;

 private:
  Gpu& gpu_;
  const Storage& storage_;
  Place convolved_;
  std::map<const RecurrentOp*, Address> layers_;
};

}  // namespace nibble::vulkan
