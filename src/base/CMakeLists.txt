nibble_library(base
  SOURCES
    error.cpp findings.cpp json.cpp log/log.cpp os/mapped_file.cpp numbers.cpp pattern.cpp log/progress_bar.cpp os/shared_module.cpp strings.cpp
    requests/memory_budget.cpp os/limits.cpp os/text_file.cpp os/thread_pool.cpp os/topology.cpp utf8.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE spdlog::spdlog Headers::UTFCPP PkgConfig::HWLOC PkgConfig::PCRE2 ${CMAKE_DL_LIBS})
