# All that the build needs, for any Linux and without root. `scripts/with-conda.sh make` creates and uses it.
name: nibble
channels:
  - conda-forge
  - nodefaults
dependencies:
  # What is built here runs wherever glibc is 2.28 or later.
  - sysroot_linux-64=2.28
  - gxx_impl_linux-64=13
  - cmake
  - make
  - ninja
  - nodejs=22
  - pkg-config
  - rust>=1.87
  # Libraries
  - fmt
  - giflib
  - libboost-headers
  - libcurl
  - libedit
  - libhwloc
  - libjpeg-turbo
  - libopenblas=*=*pthreads*
  - libpng
  - libsystemd0
  - libwebp-base
  - libxml2-devel # for hwloc.pc
  - nlohmann_json
  - openmpi
  - openssl
  - pcre2
  - prometheus-cpp
  - simdjson
  - spdlog>=1.12
  - utfcpp
  - yaml-cpp
  - zlib
  # Tests and packages
  - cli11
  - gtest
  - patchelf
  - python=3.12
  - pip
  - wheel
