#include <webp/decode.h>
#include <webp/demux.h>

#include <memory>

#include "base/error.h"
#include "images/decoders/decode.h"

namespace nibble {

Decoded decode_webp(FileBytes file) {
  constexpr const char* kDamaged = "the WebP file is damaged";
  const WebPData data{file.data(), file.size()};
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> parts(WebPDemux(&data), WebPDemuxDelete);
  WebPIterator frame{};
  if (!parts || WebPDemuxGetFrame(parts.get(), 1, &frame) == 0) fail(kDamaged);

  Decoded decoded{
      {WebPDemuxGetI(parts.get(), WEBP_FF_CANVAS_WIDTH), WebPDemuxGetI(parts.get(), WEBP_FF_CANVAS_HEIGHT)}};
  Bitmap& bitmap = decoded.bitmap;
  const MemoryLease lossless_copy(bitmap.pixels.size());
  // The demuxer has checked that the frame lies on the canvas.
  uint8_t* corner = bitmap.at(frame.y_offset, frame.x_offset);
  if (WebPDecodeRGBAInto(frame.fragment.bytes, frame.fragment.size, corner,
                         bitmap.pixels.size() - (corner - bitmap.at(0)),
                         bitmap.size.width * Image::kChannels) == nullptr) {
    fail(kDamaged);
  }
  if (WebPChunkIterator exif{}; WebPDemuxGetChunk(parts.get(), "EXIF", 1, &exif) != 0) {
    decoded.orientation = exif_orientation({exif.chunk.bytes, exif.chunk.size});
  }
  return decoded;
}

}  // namespace nibble
