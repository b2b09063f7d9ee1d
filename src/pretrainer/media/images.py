"""Decoding an image as a person sees it, and fitting or cropping it for a model."""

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
OVERSHOOT = 0.25  # beyond black and white, as resampling and sharpening leave it
BITS_PER_SAMPLE = 258  # a tag of TIFF
# Pillow would hand others, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_TOO_LARGE = "too large", f"it has over {MAX_PIXELS:,} pixels. Scale it down"

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower


def _white(image: Image.Image, values: np.ndarray) -> float:
    """Return the value of white. It follows from the file's type, so a corpus has one scale."""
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


def _white_by_brightest(image: Image.Image, values: np.ndarray) -> float:
    tops = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    return next((x for x in tops if x >= values.max()), values.max())


def _eight_bits(image: Image.Image, version: int) -> Image.Image:
    """Pillow would clip deeper values at 255, which leaves the picture white."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = (_white if version > 1 else _white_by_brightest)(image, values)
    scaled = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    scaled.info["scaled"] = True
    return scaled


def _from_inks(image: Image.Image) -> Image.Image:
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        try:
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")  # type: ignore[return-value]
        except ImageCms.PyCMSError:
            pass
    return image.convert("RGB")


def _as_seen(image: Image.Image, version: int) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or image.mode.startswith("I"):
        return _eight_bits(image, version)
    if image.mode == "CMYK":
        return _from_inks(image)
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def decode(data: bytes, least: int | None = None, version: int = 2) -> Image.Image:
    """Return the first frame, upright, in RGB or grey. A JPEG may shrink to sides of `least`.

    `version` is that of the data rules.
    """
    try:
        formats = [name for name in _FORMATS if name in Image.registered_extensions().values()]
        with Image.open(io.BytesIO(data), formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadRecord(*_TOO_LARGE)
            if least:
                image.draft(None, (least, least))
            image.load()
            return _as_seen(image, version)
    except BadRecord:
        raise
    except Image.DecompressionBombError:
        raise BadRecord(*_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise BadRecord("corrupt", "it is no image in a known format. Replace it") from None
    except Exception as error:  # each decoder raises its own kinds
        raise BadRecord("corrupt", f"it is damaged ({first_line(error)}). Replace it") from None


def _values(image: Image.Image, pictures: ImageProcessorConfig) -> np.ndarray:
    mode = "RGB" if pictures.patches.channels == 3 else "L"
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _resized_sides(image: Image.Image, pictures: ImageProcessorConfig) -> tuple[int, int]:
    if not pictures.edge:
        return pictures.stretch or pictures.patches.size
    short = min(image.size)
    return pictures.edge * image.height // short, pictures.edge * image.width // short


def fitted(image: Image.Image, pictures: ImageProcessorConfig) -> np.ndarray:
    """Return (height, width, channels) bytes, as the processors of `transformers` make them."""
    (height, width), (rows, columns) = pictures.patches.size, _resized_sides(image, pictures)
    top, left = (rows - height) // 2, (columns - width) // 2
    if rows * columns > 64 * height * width:  # a long strip would be huge before it is cut
        scale = image.width / columns
        box = left * scale, top * scale, (left + width) * scale, (top + height) * scale
        return _values(image.resize((width, height), pictures.resample, box), pictures)
    image = image.resize((columns, rows), pictures.resample)
    if (rows, columns) != (height, width):
        image = image.crop((left, top, left + width, top + height))
    return _values(image, pictures)


def cropped(
    image: Image.Image, pictures: ImageProcessorConfig, least: float, rng: np.random.Generator
) -> np.ndarray:
    """Resize a random part, of `least` to all of what `fitted` shows, and of like shape."""
    (height, width), (rows, columns) = pictures.patches.size, _resized_sides(image, pictures)
    share, skew, across, down = rng.random(4).tolist()
    side, skew = math.sqrt(least + (1 - least) * share), (4 / 3) ** (skew - 0.5)
    wide = image.width * min(1.0, width / columns * side * skew)
    high = image.height * min(1.0, height / rows * side / skew)
    left, top = across * (image.width - wide), down * (image.height - high)
    box = left, top, min(left + wide, image.width), min(top + high, image.height)
    return _values(image.resize((width, height), pictures.resample, box), pictures)


def png(pixels: np.ndarray) -> bytes:
    grey = pixels.shape[-1] == 1
    Image.fromarray(pixels[..., 0] if grey else pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def as_url(pixels: np.ndarray) -> str:
    return f"data:image/png;base64,{base64.b64encode(png(pixels)).decode()}"


def from_url(url: str) -> bytes:
    return base64.b64decode(url.partition(",")[2])
