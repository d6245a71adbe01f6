#pragma once

#include <string_view>

namespace nibble {

// The whole page, with its script and styles. web/bundle.js writes the definition.
std::string_view web_page_html();

}  // namespace nibble
