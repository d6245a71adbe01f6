#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "formats/readers/compressed_tensors/target_lists.h"

namespace nibble {

// The part of compressed-tensors' transform_config that is not already folded into the weights.
class TransformConfig {
 public:
  explicit TransformConfig(const Config& transform_config);

  void attach(const Module& module, ModuleClass kind, QuantMatrix& matrix);

  // Throws if a rotation that must run has met no module, as when its targets are in other names than the file's.
  void require_all_applied() const;
  // Whether this is a stored rotation matrix that is accounted for.
  bool owns(std::string_view tensor) const;
  // Rotating both q and k changes no score, so nibble does neither.
  bool rotates_keys() const { return rotates_keys_; }

 private:
  struct Rule {
    std::string scheme;
    std::string type;
    std::string location;  // input or output
    int size = 0;          // 0 is the whole vector
    bool permuted = false;
    bool inverse = false;
    TargetLists targets;
    TargetLists ignored;
    std::map<int64_t, DeferredFloats> matrices;  // by size
    bool applied = false;
  };

  void read_scheme(const std::string& name, const Config& scheme);
  static DeferredFloats find_matrix(const Rule& rule, int64_t size, Ledger& ledger);

  std::vector<Rule> rules_;
  std::vector<std::string> schemes_;
  std::set<std::string, std::less<>> rotated_modules_;
  bool rotates_keys_ = false;
};

}  // namespace nibble
