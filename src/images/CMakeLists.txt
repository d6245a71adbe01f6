nibble_library(images
  SOURCES bitmap.cpp image_processor.cpp resize.cpp sizing.cpp sources.cpp
          decoders/decode.cpp decoders/exif.cpp decoders/gif.cpp decoders/jpeg.cpp decoders/png.cpp decoders/webp.cpp
  PUBLIC nibble_base
  PRIVATE CURL::libcurl GIF::GIF JPEG::JPEG OpenSSL::Crypto PNG::PNG PkgConfig::WEBP)
# Only so does GCC vectorize the loops over pixels.
set_source_files_properties(bitmap.cpp resize.cpp sources.cpp PROPERTIES COMPILE_OPTIONS -O3)
