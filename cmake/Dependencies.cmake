# Every package that is missing is named at once, as Debian calls it.
set(missing_packages)

# need_package(DEBIAN_NAME NAME [arguments of find_package...])
macro(need_package debian_name name)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    list(APPEND missing_packages ${debian_name})
  endif()
endmacro()

# Defines the target PkgConfig::PREFIX.
macro(need_module debian_name prefix module)
  if(PkgConfig_FOUND)
    pkg_check_modules(${prefix} QUIET IMPORTED_TARGET ${module})
    if(NOT ${prefix}_FOUND)
      list(APPEND missing_packages ${debian_name})
    endif()
  endif()
endmacro()

# Defines the target Headers::PREFIX, for a library that not every distribution describes to CMake.
macro(need_headers debian_name prefix header)
  find_path(${prefix}_HEADERS ${header} ${ARGN})
  if(${prefix}_HEADERS)
    add_library(Headers::${prefix} INTERFACE IMPORTED)
    target_include_directories(Headers::${prefix} INTERFACE ${${prefix}_HEADERS})
  else()
    list(APPEND missing_packages ${debian_name})
  endif()
endmacro()

find_package(Threads REQUIRED)
need_package(pkgconf PkgConfig)
need_package(libfmt-dev fmt)
need_package(libspdlog-dev spdlog)
need_package(nlohmann-json3-dev nlohmann_json)
need_package(libsimdjson-dev simdjson)
need_package(libyaml-cpp-dev yaml-cpp)
need_package(libcurl4-openssl-dev CURL)
need_package(libssl-dev OpenSSL)
need_headers(libboost-dev BOOST boost/beast.hpp)
need_headers(libutfcpp-dev UTFCPP utf8.h PATH_SUFFIXES utf8cpp)
need_module(libedit-dev EDITLINE libedit)
need_module(libhwloc-dev HWLOC hwloc>=2.8)
need_module(libpcre2-dev PCRE2 libpcre2-8)
need_module(prometheus-cpp-dev PROMETHEUS prometheus-cpp-core)
if(NIBBLE_TESTS)
  need_package(libgtest-dev GTest)
  need_package(libcli11-dev CLI11) # for bench/
endif()

find_library(SYSTEMD_LIBRARY libsystemd.so.0)
if(NOT SYSTEMD_LIBRARY)
  list(APPEND missing_packages libsystemd0)
endif()

find_program(CARGO cargo HINTS $ENV{CARGO_HOME}/bin $ENV{HOME}/.cargo/bin)
if(NOT CARGO)
  list(APPEND missing_packages cargo-web)
endif()

# For the web page.
find_program(NODE node)
find_program(NPM npm)
if(NOT NODE OR NOT NPM)
  list(APPEND missing_packages npm)
endif()

if(missing_packages)
  list(JOIN missing_packages " " names)
  message(FATAL_ERROR "These packages are missing: ${names}. On Debian, `scripts/setup.sh build` installs them. "
                      "Elsewhere, `scripts/with-conda.sh make` brings its own.")
endif()
