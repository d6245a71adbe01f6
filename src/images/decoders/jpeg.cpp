// jpeglib.h uses FILE without including its header.
#include <cstdio>

#include <jerror.h>
#include <jpeglib.h>

#include <array>
#include <cstring>
#include <memory>

#include "base/error.h"
#include "base/requests/cancellation.h"
#include "images/decoders/decode.h"

namespace nibble {
namespace {

constexpr int kMaxScans = 100;  // each is a pass over the whole image, and encoders write about ten
constexpr int kExifMarker = JPEG_APP0 + 1;

[[noreturn]] void refuse(j_common_ptr state) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  state->err->format_message(state, message.data());
  fail("the JPEG file is damaged, or of a kind that cannot be read: {}", message.data());
}

// Cameras write files that draw harmless warnings. After these, pixels are lost.
void on_message(j_common_ptr state, int level) {
  const int code = state->err->msg_code;
  if (level < 0 &&
      (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC)) {
    refuse(state);
  }
}

void on_progress(j_common_ptr state) {
  CancellationScope::throw_if_cancelled();
  if (reinterpret_cast<j_decompress_ptr>(state)->input_scan_number > kMaxScans) {
    fail("the JPEG file has more than {} scans", kMaxScans);
  }
}

int orientation_of(const jpeg_decompress_struct& state) {
  for (jpeg_saved_marker_ptr marker = state.marker_list; marker != nullptr; marker = marker->next) {
    if (marker->data_length > 4 && std::memcmp(marker->data, "Exif", 4) == 0) {
      return exif_orientation({marker->data, marker->data_length});
    }
  }
  return 1;
}

// Files store what each ink leaves of the light.
void convert_cmyk(Bitmap& bitmap) {
  for (size_t at = 0; at < bitmap.pixels.size(); at += Image::kChannels) {
    uint8_t* pixel = &bitmap.pixels[at];
    for (int channel = 0; channel < 3; ++channel) {
      pixel[channel] = static_cast<uint8_t>((pixel[channel] * pixel[3] + 127) / 255);
    }
  }
}

}  // namespace

Decoded decode_jpeg(FileBytes file) {
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{.progress_monitor = on_progress};
  jpeg_decompress_struct state{.err = jpeg_std_error(&errors)};
  errors.error_exit = refuse;
  errors.emit_message = on_message;
  jpeg_create_decompress(&state);
  const std::unique_ptr<jpeg_decompress_struct, decltype(&jpeg_destroy_decompress)> owner(&state,
                                                                                          jpeg_destroy_decompress);
  state.progress = &progress;
  jpeg_mem_src(&state, file.data(), file.size());
  jpeg_save_markers(&state, kExifMarker, 0xFFFF);
  jpeg_read_header(&state, TRUE);

  Decoded decoded{{state.image_width, state.image_height}, orientation_of(state), true};
  Bitmap& bitmap = decoded.bitmap;
  const MemoryLease coefficients(
      jpeg_has_multiple_scans(&state) != FALSE ? bitmap.size.area() * state.num_components * sizeof(JCOEF) : 0);
  const bool inks = state.out_color_space == JCS_CMYK;
  if (!inks) state.out_color_space = JCS_EXT_RGBA;
  jpeg_start_decompress(&state);
  while (state.output_scanline < state.output_height) {
    JSAMPROW row = bitmap.at(state.output_scanline);
    jpeg_read_scanlines(&state, &row, 1);
  }
  if (inks) convert_cmyk(bitmap);
  return decoded;
}

}  // namespace nibble
