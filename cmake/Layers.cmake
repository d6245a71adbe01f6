# nibble_layer(NAME [allowed...]) adds the targets of src/NAME. Its files may include only its own headers, and the
# folders and single headers that are listed. Linking alone would not notice the use of a header, so the layer's library
# depends on a target that reads its includes.
function(nibble_layer name)
  set(folder ${PROJECT_SOURCE_DIR}/src/${name})
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/CheckIncludes.cmake)
  set(stamp ${PROJECT_BINARY_DIR}/${name}.includes-checked)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.h ${folder}/*.cpp ${folder}/*.cuh ${folder}/*.cu)
  list(FILTER sources EXCLUDE REGEX "/bridge/target/")
  add_custom_command(OUTPUT ${stamp}
    COMMAND ${CMAKE_COMMAND} "-DSOURCES=${sources}" "-DALLOWED=${name}/;${ARGN}" -P ${script}
    COMMAND ${CMAKE_COMMAND} -E touch ${stamp}
    DEPENDS ${sources} ${script}
    COMMENT "Checking the includes of ${name}/"
    VERBATIM)
  add_custom_target(nibble_${name}_includes DEPENDS ${stamp})
  add_subdirectory(${folder})
  add_dependencies(nibble_${name} nibble_${name}_includes)
endfunction()
