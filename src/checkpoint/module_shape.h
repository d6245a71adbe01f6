#pragma once

#include <cstdint>

namespace nibble {

// Configs pick modules by class as well as by name.
enum class ModuleClass : uint8_t { linear, embedding, bare_router };

struct ModuleShape {
  int64_t rows = 0;  // outputs and inputs, as the architecture gives them
  int64_t cols = 0;
  ModuleClass kind = ModuleClass::linear;
  // For one expert of tensors that stack them all.
  int experts = 0;
  int expert = 0;
  bool inputs_first = false;  // also of a lone matrix, which is then a bare parameter as a stack is
  // For one of the matrices that a module fuses, which may each have a scale of their own.
  int parts = 1;
  int part = 0;
};

}  // namespace nibble
