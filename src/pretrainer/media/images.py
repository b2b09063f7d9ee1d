"""Decoding images as a viewer would show them, and resizing or cropping them for a model."""

import base64
import io
import math
import warnings

import numpy as np

from pretrainer.core.errors import BadRecord, first_line, missing_extra
from pretrainer.media.config import ImageProcessorConfig

try:
    from PIL import Image, ImageOps
except ImportError:
    raise missing_extra("Reading images", "images") from None

MAX_PIXELS = 80_000_000
OVERSHOOT = 0.25  # the fraction by which resampling or sharpening may exceed black or white
BITS_PER_SAMPLE = 258  # a TIFF tag
# Only these formats are opened, because Pillow runs external programs for others, such as EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_TOO_LARGE = "too large", f"it has over {MAX_PIXELS:,} pixels. Scale it down"

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower


def _white_level(image: Image.Image, values: np.ndarray) -> float:
    """Return the value of white in an image with over 8 bits per sample.

    It depends on the file's type and not on its content, so that a whole corpus has one scale.
    """
    if image.mode == "F":
        white = 1.0
    else:  # Pillow widens the samples of a PGM to 16 bits, but not those of a 12-bit TIFF
        white = 4095 if getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE) == (12,) else 65535
    low, high = values.min(), values.max()
    overshoots = low < -OVERSHOOT * white or high > (1 + OVERSHOOT) * white
    if overshoots or (image.mode != "F" and low < 0) or (white == 65535 and 0 < high < 4096):
        raise BadRecord(
            "unclear scale",
            f"its values run from {low:g} to {high:g} where white is {white:g}, so their scale is "
            "unclear. Save the images with 8 bits, all scaled alike",
        )
    return white


def _white_level_v1(image: Image.Image, values: np.ndarray) -> float:
    """Guess the value of white from the brightest pixel, as data version 1 does."""
    levels = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    return next((x for x in levels if x >= values.max()), values.max())


def _to_8_bit(image: Image.Image, version: int) -> Image.Image:
    """Rescale a deep image to 8 bits. Pillow would clip it at 255, leaving it almost white."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = _white_level(image, values) if version > 1 else _white_level_v1(image, values)
    scaled = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    scaled.info["scaled"] = True
    return scaled


def _cmyk_to_rgb(image: Image.Image) -> Image.Image:
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        try:
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")  # type: ignore[return-value]
        except ImageCms.PyCMSError:
            pass
    return image.convert("RGB")


def _to_displayed(image: Image.Image, version: int) -> Image.Image:
    """Apply the EXIF orientation, and convert to 8-bit grey or RGB on a white background."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or image.mode.startswith("I"):
        return _to_8_bit(image, version)
    if image.mode == "CMYK":
        return _cmyk_to_rgb(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def decode(data: bytes, min_side: int | None = None, version: int = 2) -> Image.Image:
    """Decode an image file, or the first image of an animation, to upright RGB or grey.

    With `min_side`, a JPEG may be decoded at a lower resolution, though not below that many pixels
    on a side. `version` is the data version.
    """
    try:
        formats = [name for name in _FORMATS if name in Image.registered_extensions().values()]
        with Image.open(io.BytesIO(data), formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadRecord(*_TOO_LARGE)
            if min_side:
                image.draft(None, (min_side, min_side))
            image.load()
            return _to_displayed(image, version)
    except BadRecord:
        raise
    except Image.DecompressionBombError:
        raise BadRecord(*_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise BadRecord("corrupt", "it is no image in a known format. Replace it") from None
    except Exception as error:  # each decoder raises its own exception types
        raise BadRecord("corrupt", f"it is damaged ({first_line(error)}). Replace it") from None


def _to_array(image: Image.Image, config: ImageProcessorConfig) -> np.ndarray:
    mode = "RGB" if config.patches.channels == 3 else "L"
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _resized_size(image: Image.Image, config: ImageProcessorConfig) -> tuple[int, int]:
    """Return the (height, width) to which an image is resized before it is cropped."""
    if not config.edge:
        return config.stretch or config.patches.size
    short = min(image.size)
    return config.edge * image.height // short, config.edge * image.width // short


def resize_and_center_crop(image: Image.Image, config: ImageProcessorConfig) -> np.ndarray:
    """Resize and centre-crop as `transformers` does, to uint8 (height, width, channels)."""
    height, width = config.patches.size
    rows, columns = _resized_size(image, config)
    top, left = (rows - height) // 2, (columns - width) // 2
    # Resizing all of a long strip would take too much memory.
    if rows * columns > 64 * height * width:
        scale = image.width / columns
        box = left * scale, top * scale, (left + width) * scale, (top + height) * scale
        return _to_array(image.resize((width, height), config.resample, box), config)
    image = image.resize((columns, rows), config.resample)
    if (rows, columns) != (height, width):
        image = image.crop((left, top, left + width, top + height))
    return _to_array(image, config)


def random_resized_crop(
    image: Image.Image, config: ImageProcessorConfig, min_area: float, rng: np.random.Generator
) -> np.ndarray:
    """Crop at random and resize, like torchvision's `RandomResizedCrop`.

    The crop has between `min_area` and 1 times the area of the centre crop, and a similar aspect
    ratio.
    """
    height, width = config.patches.size
    rows, columns = _resized_size(image, config)
    area_draw, skew_draw, x_draw, y_draw = rng.random(4).tolist()
    side = math.sqrt(min_area + (1 - min_area) * area_draw)
    skew = (4 / 3) ** (skew_draw - 0.5)
    crop_width = image.width * min(1.0, width / columns * side * skew)
    crop_height = image.height * min(1.0, height / rows * side / skew)
    left, top = x_draw * (image.width - crop_width), y_draw * (image.height - crop_height)
    box = left, top, min(left + crop_width, image.width), min(top + crop_height, image.height)
    return _to_array(image.resize((width, height), config.resample, box), config)


def encode_png(pixels: np.ndarray) -> bytes:
    grey = pixels.shape[-1] == 1
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if grey else pixels).save(file, "PNG")
    return file.getvalue()


def to_data_url(pixels: np.ndarray) -> str:
    return f"data:image/png;base64,{base64.b64encode(encode_png(pixels)).decode()}"


def from_data_url(url: str) -> bytes:
    return base64.b64decode(url.partition(",")[2])
