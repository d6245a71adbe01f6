#include "images/decoders/decode.h"

#include <algorithm>

#include "base/error.h"

namespace nibble {
namespace {

Decoded decode_by_signature(std::string_view file) {
  const FileBytes bytes(reinterpret_cast<const uint8_t*>(file.data()), file.size());
  const auto has = [&](size_t at, std::string_view mark) {
    return file.substr(std::min(at, file.size())).starts_with(mark);
  };
  if (has(0, "\xFF\xD8\xFF")) return decode_jpeg(bytes);
  if (has(0, "\x89PNG")) return decode_png(bytes);
  if (has(0, "RIFF") && has(8, "WEBP")) return decode_webp(bytes);
  if (has(0, "GIF8")) return decode_gif(bytes);
  if (file.empty()) fail("it is empty");
  if (has(4, "ftyp")) fail("it is HEIC, AVIF or a video. Convert it to JPEG, PNG, WebP or GIF");
  fail("it is not a JPEG, PNG, WebP or GIF file");
}

}  // namespace

Bitmap decode_image(std::string_view file) {
  Decoded decoded = decode_by_signature(file);
  if (!decoded.opaque) lay_over_white(decoded.bitmap);
  return turn_upright(std::move(decoded.bitmap), decoded.orientation);
}

}  // namespace nibble
