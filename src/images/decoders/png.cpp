#include <png.h>

#include <algorithm>

#include "base/error.h"
#include "base/requests/cancellation.h"
#include "images/decoders/decode.h"

namespace nibble {
namespace {

[[noreturn]] void refuse(png_structp /*state*/, png_const_charp message) {
  fail("the PNG file is damaged: {}", printable(message));
}

void ignore_warning(png_structp /*state*/, png_const_charp /*message*/) {}

void read_png_bytes(png_structp state, png_bytep to, size_t count) {
  CancellationScope::throw_if_cancelled();
  FileBytes& rest = *static_cast<FileBytes*>(png_get_io_ptr(state));
  if (count > rest.size()) refuse(state, "it ends too soon");
  std::copy_n(rest.begin(), count, to);
  rest = rest.subspan(count);
}

struct Reader {
  Reader() = default;
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() { png_destroy_read_struct(&state, &info, nullptr); }

  png_structp state = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, refuse, ignore_warning);
  png_infop info = png_create_info_struct(state);
};

}  // namespace

Decoded decode_png(FileBytes file) {
  const Reader reader;
  png_structp state = reader.state;
  png_infop info = reader.info;
  if (info == nullptr) throw std::bad_alloc();
  png_set_read_fn(state, &file, read_png_bytes);
  png_set_user_limits(state, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // Bitmap has lower ones, and explains them
  // Texts and profiles are compressed, and could grow without bound.
  png_set_keep_unknown_chunks(state, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
  png_set_keep_unknown_chunks(state, PNG_HANDLE_CHUNK_AS_DEFAULT, reinterpret_cast<png_const_bytep>("eXIf"), 1);
  png_read_info(state, info);

  Decoded decoded{{png_get_image_width(state, info), png_get_image_height(state, info)}};
  png_set_expand(state);
  png_set_strip_16(state);
  png_set_gray_to_rgb(state);
  png_set_add_alpha(state, 0xFF, PNG_FILLER_AFTER);
  const int passes = png_set_interlace_handling(state);
  png_read_update_info(state, info);
  for (int pass = 0; pass < passes; ++pass) {
    for (int row = 0; row < decoded.bitmap.size.height; ++row) png_read_row(state, decoded.bitmap.at(row), nullptr);
  }
  png_read_end(state, info);

  png_uint_32 size = 0;
  if (png_bytep exif = nullptr; png_get_eXIf_1(state, info, &size, &exif) != 0) {
    decoded.orientation = exif_orientation({exif, size});
  }
  return decoded;
}

}  // namespace nibble
