#include "images/image_processor.h"

#include <openssl/evp.h>

#include <algorithm>

#include "base/error.h"
#include "images/decoders/decode.h"
#include "images/resize.h"
#include "images/sizing.h"

namespace nibble {
namespace {

ImageKey extended(const ImageKey& key, std::string_view more) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  ImageKey result{};
  if (!context || EVP_DigestInit(context.get(), EVP_sha256()) != 1 ||
      EVP_DigestUpdate(context.get(), key.data(), key.size()) != 1 ||
      EVP_DigestUpdate(context.get(), more.data(), more.size()) != 1 ||
      EVP_DigestFinal(context.get(), result.data(), nullptr) != 1) {
    fail("OpenSSL failed to hash it");
  }
  return result;
}

// Black where it reaches past the bitmap.
Bitmap cut_tile(const Bitmap& bitmap, int top, int left, int side) {
  Bitmap tile(side, side);
  const int64_t width = std::min(side, bitmap.size.width - left);
  for (int row = 0; width > 0 && row < std::min(side, bitmap.size.height - top); ++row) {
    std::copy_n(bitmap.at(top + row, left), width * Image::kChannels, tile.at(row));
  }
  return tile;
}

ProcessedImage lay_out(const Bitmap& original, const ImageKey& key, const ImageRules& rules) {
  ProcessedImage result{.text = rules.before};
  const auto add = [&](Bitmap bitmap) {
    const Image& image = result.tiles.emplace_back(
        Image{extended(key, std::to_string(result.tiles.size())), bitmap.size.height / rules.token_side(),
              bitmap.size.width / rules.token_side(), std::move(bitmap.pixels)});
    for (int token = 0; token < image.tokens(); ++token) result.text += rules.token;
  };
  const ImageFit fit = fit_image(original.size, rules);
  Bitmap whole = resize(original, fit.size, rules.filter);
  if (fit.rows * fit.columns > 1) {
    for (int row = 0; row < fit.rows; ++row) {
      for (int column = 0; column < fit.columns; ++column) {
        add(cut_tile(whole, row * rules.side, column * rules.side, rules.side));
        result.text += column + 1 < fit.columns ? rules.after_tile : rules.after_row;
      }
    }
    whole = resize(original, {rules.side, rules.side}, rules.filter);
  }
  result.text += rules.before_whole;
  add(rules.sizing == Sizing::tiles ? cut_tile(whole, 0, 0, rules.side) : std::move(whole));
  result.text += rules.after;
  return result;
}

}  // namespace

size_t ProcessedImage::bytes() const {
  size_t bytes = text.size();
  for (const Image& tile : tiles) bytes += tile.pixels.size();
  return bytes;
}

std::shared_ptr<const ProcessedImage> ImageProcessor::process(std::string_view url, std::string_view salt) const {
  const LeasedText file = read_image_url(url, options_.access);
  const ImageKey key = extended(extended({}, salt), file.text());
  if (const std::scoped_lock lock(mutex_); auto known = cache_.find(key)) return known;
  auto image = std::make_shared<const ProcessedImage>(lay_out(decode_image(file.text()), key, rules_));
  const std::scoped_lock lock(mutex_);
  cache_.add(key, image, image->bytes());
  return image;
}

}  // namespace nibble
