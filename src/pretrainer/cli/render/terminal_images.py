"""Draws an image in a terminal with ANSI colours."""

import io

MAX_COLUMNS, MAX_ROWS = 64, 32  # in pixels


def format_image(url: str) -> str:
    """Return the image in a data URL as coloured half blocks, two pixels per character."""
    from pretrainer.media.images import Image, from_data_url

    image = Image.open(io.BytesIO(from_data_url(url))).convert("RGB")
    image.thumbnail((MAX_COLUMNS, MAX_ROWS))

    def colour(layer: int, x: int, y: int) -> str:
        red, green, blue = image.getpixel((x, min(y, image.height - 1)))  # type: ignore[misc]
        return f"\x1b[{layer};2;{red};{green};{blue}m"

    return "\n".join(
        "".join(f"{colour(38, x, y)}{colour(48, x, y + 1)}▀" for x in range(image.width))
        + "\x1b[0m"
        for y in range(0, image.height, 2)
    )
