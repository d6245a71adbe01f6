nibble_library(export
  SOURCES
    blas.cpp calibration.cpp checkpoint_writer.cpp coded_matrix.cpp convert.cpp dequantize.cpp error_feedback.cpp
    quantize.cpp rewrite.cpp stored_modules.cpp packers/compressed_tensors.cpp packers/gptq_and_awq.cpp
  PUBLIC nibble_plan
  PRIVATE nibble_engine ${CMAKE_DL_LIBS})
set_source_files_properties(error_feedback.cpp PROPERTIES COMPILE_OPTIONS -O3)
