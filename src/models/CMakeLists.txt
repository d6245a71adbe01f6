file(GLOB families CONFIGURE_DEPENDS families/*.cpp)
nibble_library(models
  SOURCES families.cpp recurrent.cpp rope.cpp spec_builder.cpp ${families}
  PUBLIC nibble_checkpoint)
