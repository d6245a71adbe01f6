file(GLOB families CONFIGURE_DEPENDS drafters/*.cpp families/*.cpp towers/*.cpp)
nibble_library(models
  SOURCES families.cpp head.cpp recurrent.cpp rope.cpp sentence_transformers.cpp spec_builder.cpp ${families}
  PUBLIC nibble_checkpoint)
