# The CPU backend and its tests alone, with no library that would have to be built for the target. See test_neon.sh.
cmake_minimum_required(VERSION 3.25)
project(nibble_arm64 LANGUAGES CXX)

cmake_path(SET PROJECT_SOURCE_DIR NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
set(src ${PROJECT_SOURCE_DIR}/src)
set(googletest /usr/src/googletest/googletest)
include(${PROJECT_SOURCE_DIR}/cmake/Toolchain.cmake)
include(${PROJECT_SOURCE_DIR}/cmake/Targets.cmake)
add_compile_definitions(FMT_HEADER_ONLY NIBBLE_CUDA_MODULE_VERSION="" NIBBLE_VULKAN_MODULE_VERSION="")
add_compile_options(-idirafter /usr/include -Wno-psabi)

nibble_library(backend_interface SOURCES
  ${src}/base/error.cpp ${src}/base/os/mapped_file.cpp ${src}/base/numbers.cpp ${src}/base/os/shared_module.cpp
  ${src}/base/os/limits.cpp ${src}/base/os/thread_pool.cpp ${src}/base/utf8.cpp
  ${src}/plan/program/work_shape.cpp ${src}/quant/sources/decode_source.cpp ${src}/quant/encoding.cpp ${src}/quant/sources/random_source.cpp ${src}/quant/transforms.cpp)
add_subdirectory(${src}/backend/cpu cpu)

add_executable(backend_test
  ../attention_test.cpp ../cpu_test.cpp ../experts_test.cpp ../product_test.cpp ../reference.cpp ../rig.cpp
  ../row_ops_test.cpp ${src}/backend/devices.cpp ${src}/backend/cuda/costs.cpp ${src}/backend/cuda/loader.cpp
  one_node.cpp ${src}/backend/vulkan/costs.cpp ${src}/backend/vulkan/loader.cpp
  ${googletest}/src/gtest-all.cc ${googletest}/src/gtest_main.cc)
target_compile_options(backend_test PRIVATE -O1 -fopenmp-simd)
target_include_directories(backend_test SYSTEM PRIVATE ${googletest} ${googletest}/include)
target_include_directories(backend_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(backend_test PRIVATE nibble_cpu)
