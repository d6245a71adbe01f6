#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string_view>

#include "base/error.h"

namespace nibble::testing {

// Succeeds if `action` throws an Error whose message holds every one of `fragments`.
template <class Action>
::testing::AssertionResult fails_with(const Action& action, std::initializer_list<std::string_view> fragments) {
  try {
    action();
  } catch (const Error& error) {
    for (const std::string_view fragment : fragments) {
      if (std::string_view(error.what()).find(fragment) == std::string_view::npos) {
        return ::testing::AssertionFailure() << "'" << fragment << "' is not in: " << error.what();
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "no error was thrown";
}

}  // namespace nibble::testing
