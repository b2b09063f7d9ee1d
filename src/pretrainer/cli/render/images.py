"""A picture in a terminal's colours, two pixels to each character."""

import io

MAX_COLUMNS, MAX_ROWS = 64, 32  # of pixels


def in_colours(url: str) -> str:
    from pretrainer.media.images import Image, from_url

    image = Image.open(io.BytesIO(from_url(url))).convert("RGB")
    image.thumbnail((MAX_COLUMNS, MAX_ROWS))

    def colour(layer: int, x: int, y: int) -> str:
        red, green, blue = image.getpixel((x, min(y, image.height - 1)))  # type: ignore[misc]
        return f"\x1b[{layer};2;{red};{green};{blue}m"

    return "\n".join(
        "".join(f"{colour(38, x, y)}{colour(48, x, y + 1)}▀" for x in range(image.width))
        + "\x1b[0m"
        for y in range(0, image.height, 2)
    )
