"""Decodes image files to upright 8-bit RGB on white."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from galley.server.core.types import Pixels

# An allowlist, because some of Pillow's other readers start outside programs.
FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP")

_TAG = ExifTags.Base
_NEARLY_WHITE = 240


class ImageError(ValueError):
    """The bytes are not a usable image. The message is for the user."""


class TooManyPixelsError(ImageError):
    """The header announces more pixels than are allowed. Nothing was decoded."""


def decode(data: bytes, max_pixels: int) -> Image.Image:
    """The first frame of an image file, as `to_rgb` gives it."""
    return to_rgb(open_image(data), max_pixels)


def from_pixels(pixels: Pixels) -> Image.Image:
    is_grey = pixels.shape[2] == 1
    return Image.fromarray(pixels[..., 0]).convert("RGB") if is_grey else Image.fromarray(pixels)


def open_image(data: bytes) -> Image.Image:
    """Read the header only. The format comes from the bytes, never from a name or media type."""
    with reader_errors():
        return Image.open(io.BytesIO(data), formats=FORMATS)


def open_file(path: Path) -> Image.Image:
    """For workers: it takes more formats, whose decoders must not crash or block a frontend."""
    formats = [*FORMATS, "AVIF", "JPEG2000"]
    with path.open("rb") as file:
        if file.read(8)[4:] == b"ftyp":
            import pillow_heif  # Large, and few files need it.

            pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
            formats.append("HEIF")
    with reader_errors():
        try:
            return Image.open(path, formats=formats)
        except UnidentifiedImageError as error:
            raise ImageError("The image's header is cut off or damaged.") from error


@contextmanager
def reader_errors() -> Iterator[None]:
    """Pillow's readers raise many kinds of exception on a bad file. Raise ImageError instead."""
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise TooManyPixelsError("The image has too many pixels; scale it down.") from error
    except UnidentifiedImageError as error:
        raise ImageError(
            "The file is not a PNG, JPEG, WebP, TIFF, GIF or BMP image, or its header is "
            "cut off or damaged."
        ) from error
    except Exception as error:
        raise ImageError(f"The image is cut off or damaged ({error}).") from error


def check_size(size: tuple[int, int], max_pixels: int) -> None:
    width, height = size
    if width * height > max_pixels:
        raise TooManyPixelsError(
            f"The image is {width}x{height} pixels, over the limit of {max_pixels:,}; "
            "scale it down."
        )


def to_rgb(image: Image.Image, max_pixels: int) -> Image.Image:
    """Decode the current frame as a viewer shows it. Plain upright RGB is returned uncopied."""
    check_size(image.size, max_pixels)
    with reader_errors():
        stretch = _fax_stretch(image)
        image.load()
        orientation = _orientation(image)
        page = _on_white(_to_8_bits(image))
    if stretch != (1, 1):
        size = (page.width * stretch[0], page.height * stretch[1])
        check_size(size, max_pixels)
        page = page.resize(size, Image.Resampling.BICUBIC)
    if 2 <= orientation <= 8:
        # Keep only this tag: exif_transpose rewrites the metadata, and fails if it is damaged.
        page.info = {}
        page.getexif()[_TAG.Orientation] = orientation
        page = ImageOps.exif_transpose(page)
    return page


def _orientation(image: Image.Image) -> int:
    """Call after decoding, when Pillow has already rotated a TIFF and dropped its tag."""
    with suppress(Exception):  # Damaged metadata does not make the pixels unreadable.
        return int(image.getexif().get(_TAG.Orientation, 1))
    return 1


def _fax_stretch(image: Image.Image) -> tuple[int, int]:
    """Standard fax is 204x98 dpi: its pixels are twice as tall as they are wide."""
    if image.format != "TIFF":
        return 1, 1
    across, down = (float(value) for value in image.info.get("dpi", (0, 0)))
    if across > 1 and down > 1:
        if 1.75 < across / down < 2.25:
            return 1, 2
        if 1.75 < down / across < 2.25:
            return 2, 1
    return 1, 1


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit and float grey down. Pillow's conversion clips at 255, giving a white page."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    import numpy as np  # Slow to import, and few files need it.

    values = np.asarray(image)
    shades = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    brightest = float(shades.max())
    # Scanners put 10, 12 or 14 bits into 16 without saying so, and floats run to 1 or to 255.
    white = next((top for top in (1, 255, 1023, 4095, 16383, 65535) if brightest <= top), brightest)
    shades *= 255 / white
    grey = Image.fromarray(shades.round().clip(0, 255).astype(np.uint8))
    if getattr(image, "tag_v2", {}).get(_TAG.PhotometricInterpretation) == 0:
        grey = ImageOps.invert(grey)  # "White is zero", which Pillow honours only up to 8 bits.
    if isinstance(clear := image.info.get("transparency"), int):
        grey.paste(255, mask=Image.fromarray(values == clear))
    return grey


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # With a bad profile, use the plain conversion.
            srgb = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    shades = page.convert("L").histogram()
    if not any(shades[:_NEARLY_WHITE]):
        # White text on a transparent background would vanish, so draw it in black.
        ink = layer.getchannel("A")
        coverage = ink.histogram()
        if sum(coverage[128:]) < sum(coverage[:128]):
            return ImageOps.invert(ink).convert("RGB")
    return page
