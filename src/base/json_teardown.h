#pragma once

#include <nlohmann/json.hpp>

#include "base/json.h"

namespace nibble {

// Empties a document without allocating. Its destructor would allocate a list of all its values, and end the process
// if that failed.
inline void tear_down(Json& document) {
  if (auto* items = document.get_ptr<Json::array_t*>()) {
    for (Json& item : *items) tear_down(item);
    items->clear();
  } else if (auto* members = document.get_ptr<Json::object_t*>()) {
    for (auto& member : *members) tear_down(member.second);
    members->clear();
  }
}

// For a document that may be large.
struct TornDownJson {
  ~TornDownJson() { tear_down(value); }

  Json value;
};

}  // namespace nibble
