#include <gif_lib.h>

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "base/error.h"
#include "images/decoders/decode.h"

namespace nibble {
namespace {

[[noreturn]] void refuse(int error) {
  const char* cause = GifErrorString(error);
  fail("the GIF file is damaged: {}", cause == nullptr ? "it has no image" : cause);
}

int read_gif_bytes(GifFileType* gif, GifByteType* to, int wanted) {
  FileBytes& rest = *static_cast<FileBytes*>(gif->UserData);
  const size_t count = std::min<size_t>(wanted, rest.size());
  std::copy_n(rest.begin(), count, to);
  rest = rest.subspan(count);
  return static_cast<int>(count);
}

// Reads up to the first frame's pixels, and gives the colour that is transparent in it.
int find_frame(GifFileType* gif) {
  GraphicsControlBlock control{.TransparentColor = NO_TRANSPARENT_COLOR};
  for (GifRecordType record{}; DGifGetRecordType(gif, &record) == GIF_OK && record != TERMINATE_RECORD_TYPE;) {
    if (record == IMAGE_DESC_RECORD_TYPE) {
      if (DGifGetImageDesc(gif) != GIF_OK) break;
      return control.TransparentColor;
    }
    int kind = 0;
    GifByteType* block = nullptr;
    if (DGifGetExtension(gif, &kind, &block) != GIF_OK) break;
    if (kind == GRAPHICS_EXT_FUNC_CODE && block != nullptr) DGifExtensionToGCB(block[0], block + 1, &control);
    while (block != nullptr) {
      if (DGifGetExtensionNext(gif, &block) != GIF_OK) refuse(gif->Error);
    }
  }
  refuse(gif->Error);
}

}  // namespace

Decoded decode_gif(FileBytes file) {
  int error = 0;
  const auto close = [](GifFileType* opened) { DGifCloseFile(opened, nullptr); };
  const std::unique_ptr<GifFileType, decltype(close)> gif(DGifOpen(&file, read_gif_bytes, &error), close);
  if (!gif) refuse(error);
  const int transparent = find_frame(gif.get());
  const GifImageDesc& frame = gif->Image;
  const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif->SColorMap;
  if (palette == nullptr || frame.Width == 0) refuse(D_GIF_ERR_NO_COLOR_MAP);

  Decoded decoded{{std::max(gif->SWidth, frame.Left + frame.Width), std::max(gif->SHeight, frame.Top + frame.Height)}};
  std::vector<GifPixelType> line(frame.Width);
  // Each pass has its first row and its step.
  using Passes = std::vector<std::pair<int, int>>;
  for (const auto& [first, step] : frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
    for (int row = first; row < frame.Height; row += step) {
      if (DGifGetLine(gif.get(), line.data(), frame.Width) != GIF_OK) refuse(gif->Error);
      for (int column = 0; column < frame.Width; ++column) {
        if (line[column] == transparent) continue;
        const GifColorType colour = line[column] < palette->ColorCount ? palette->Colors[line[column]] : GifColorType{};
        std::ranges::copy(std::array<uint8_t, 4>{colour.Red, colour.Green, colour.Blue, 255},
                          decoded.bitmap.at(frame.Top + row, frame.Left + column));
      }
    }
  }
  return decoded;
}

}  // namespace nibble
