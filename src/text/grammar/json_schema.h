#pragma once

#include "base/json.h"

namespace nibble {

// llguidance refuses a whole schema for one keyword that it lacks. This drops those that forbid nothing where they
// stand, and restates those that its own keywords can say. The rest stay, for it to refuse by name.
void simplify_schema(Json& schema);

// The end of a chain of $ref within `root`, or `schema` itself. Keywords beside a $ref are not merged.
const Json& follow_references(const Json& schema, const Json& root);

// A part of `root` as a document of its own, with copies of what it refers to.
Json self_contained(Json part, const Json& root);

}  // namespace nibble
