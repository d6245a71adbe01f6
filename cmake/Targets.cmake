# nibble_library(NAME SOURCES ... [PUBLIC targets...] [PRIVATE targets...]) defines nibble_NAME.
function(nibble_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(nibble_${name} STATIC ${ARG_SOURCES})
  target_include_directories(nibble_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(nibble_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

# nibble_test(NAME SOURCES ... LIBRARIES ...) defines the GoogleTest program NAME_test.
function(nibble_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${ARG_LIBRARIES} nibble_test_support GTest::gtest_main)
  target_compile_options(${name}_test PRIVATE -O1)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endfunction()
