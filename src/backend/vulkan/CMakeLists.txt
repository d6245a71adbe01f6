nibble_library(vulkan_loader
  SOURCES costs.cpp loader.cpp
  PUBLIC nibble_backend_interface)
set(version_definition NIBBLE_VULKAN_MODULE_VERSION="${PROJECT_VERSION}")
target_compile_definitions(nibble_vulkan_loader PRIVATE ${version_definition})

option(NIBBLE_VULKAN "Build the Vulkan module if glslc and Vulkan's headers are found" ON)
if(NIBBLE_VULKAN)
  find_program(NIBBLE_GLSLC glslc HINTS $ENV{VULKAN_SDK}/bin)
  find_path(NIBBLE_VULKAN_HEADERS vulkan/vulkan_core.h HINTS $ENV{VULKAN_SDK}/include)
endif()
if(NOT NIBBLE_VULKAN OR NOT NIBBLE_GLSLC OR NOT NIBBLE_VULKAN_HEADERS)
  message(STATUS "Building without the Vulkan module")
  return()
endif()

set(folder ${CMAKE_CURRENT_SOURCE_DIR}/shaders)
set(glslc ${NIBBLE_GLSLC} --target-env=vulkan1.2 $<$<BOOL:${NIBBLE_WERROR}>:-Werror>)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(WRITE ${generated}/probe.comp "#version 460\n#extension GL_KHR_cooperative_matrix : require\n"
  "#extension GL_EXT_integer_dot_product : require\nvoid main() {}\n")
execute_process(COMMAND ${NIBBLE_GLSLC} --target-env=vulkan1.2 -o - ${generated}/probe.comp
  RESULT_VARIABLE glslc_failed OUTPUT_QUIET ERROR_QUIET)
file(STRINGS ${NIBBLE_VULKAN_HEADERS}/vulkan/vulkan_core.h has_matrices REGEX "define VK_KHR_cooperative_matrix ")
if(glslc_failed OR NOT has_matrices)
  message(WARNING "Building without the Vulkan module, as ${NIBBLE_GLSLC} or the headers in ${NIBBLE_VULKAN_HEADERS} "
    "are too old. scripts/find-vulkan.sh fetches newer ones")
  unset(NIBBLE_GLSLC CACHE)
  unset(NIBBLE_VULKAN_HEADERS CACHE)
  return()
endif()

# add_shader(NAME SOURCE [flags of glslc...]) compiles it into the module, as shaders::NAME.
macro(add_shader name source)
  add_custom_command(OUTPUT ${generated}/${name}.inc
    COMMAND ${glslc} -O ${ARGN} -I ${folder} -mfmt=num -MD -MF ${generated}/${name}.d -o ${generated}/${name}.inc
      ${folder}/${source}.comp
    DEPENDS ${folder}/${source}.comp
    DEPFILE ${generated}/${name}.d
    COMMAND_EXPAND_LISTS VERBATIM)
  list(APPEND compiled_shaders ${generated}/${name}.inc)
  string(APPEND definitions "static const uint32_t ${name}_words[] = {\n#include \"${name}.inc\"\n};\n"
    "const Shader ${name} = {\"${name}\", ${name}_words};\n")
endmacro()

foreach(source
    attention/attend_prompt attention/attend_row attention/rope_and_cache
    lora/lora_expand lora/lora_shrink
    moe/group moe/mix moe/route
    products/combine products/embed products/gemm products/gemv products/stage
    recurrent/convolve recurrent/gate_state recurrent/keep_history recurrent/recur
    rows/norm rows/pool rows/read_through rows/rescale
    sampling/best sampling/sample)
  cmake_path(GET source FILENAME name)
  add_shader(${name} ${source})
endforeach()
add_shader(cooperative_gemm products/gemm -DCOOPERATIVE)
file(CONFIGURE OUTPUT ${generated}/shaders.cpp
  CONTENT "#include \"backend/vulkan/shaders/shaders.h\"\nnamespace nibble::vulkan::shaders {\n${definitions}}\n")

add_library(nibble_vulkan MODULE
  executable.cpp matrix_loader.cpp step_upload.cpp vulkan_backend.cpp
  device/api.cpp device/commands.cpp device/device_traits.cpp device/gpu.cpp device/logical_device.cpp device/memory.cpp
  ops/all_reduce.cpp ops/attention.cpp ops/lora.cpp ops/matmul.cpp ops/matrix_set.cpp ops/moe.cpp ops/recurrent.cpp
  ops/sampler.cpp ${generated}/shaders.cpp ${compiled_shaders})
nibble_join_folders(nibble_vulkan)
target_include_directories(nibble_vulkan SYSTEM PRIVATE ${NIBBLE_VULKAN_HEADERS})
target_link_libraries(nibble_vulkan PRIVATE nibble_vulkan_loader ${CMAKE_DL_LIBS})
target_compile_definitions(nibble_vulkan PRIVATE ${version_definition} VK_NO_PROTOTYPES)
target_link_options(nibble_vulkan PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
set_target_properties(nibble_vulkan PROPERTIES CXX_VISIBILITY_PRESET hidden)
