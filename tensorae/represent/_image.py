"""Image files as height x width x colour."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from .._estimator import POSITIVE
from .._input import Array
from ._files import File, FilePath
from ._pictures import (
    MAX_PIXELS,
    PICTURE_CONSTRAINTS,
    WHITE,
    Size,
    SizeLike,
    check_pixels,
    choose_size,
    finish,
    scaled_size,
)
from ._tensorizer import SHARED_CONSTRAINTS, Tensorizer

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageCms import ImageCmsTransform

_LONGEST_DEFAULT_SIDE = 128
# Cheap ways to shrink (JPEG's own, and block means) stop at this multiple of the final size.
_HEADROOM = 2
_ORIENTATION_TAG = 0x0112
_SIDEWAYS = 5, 6, 7, 8


class ImageTensorizer(Tensorizer):
    """Image files, of any sizes and of any format that Pillow decodes, as sRGB or grey pixels.

    Images are turned upright by their EXIF data, converted from their colour profile, and laid on
    white where transparent. An animation or a file of several pages gives its first image.

    Parameters
    ----------
    size : "auto", int or (height, width)
        "auto" is the training images' median size, shrunk so that no side exceeds 128.
    grey : bool
        Give 0.299 R + 0.587 G + 0.114 B, and no colour mode.
    resize : {"stretch", "crop", "pad"}
        For an image of other proportions: distort it, keep its centre, or add white margins.
    white_level : float, optional
        The value of white in grey images of more than 8 bits, such as 4095 for a 12-bit camera.
        By default 65535 for 16 bits and 1 for floats.
    memmap_dir : path, optional
        Write each result to a new .npy file in this folder, and return it memory-mapped.
    n_threads : int, optional
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    sample_shape_ : tuple
        (height, width, 3), or (height, width) for grey.
    dtype_ : str
        "uint8", or "float32" if the training images are grey with more than 8 bits. Values run
        from 0 to 255 in both.
    """

    _kind, _library, _extra = "an image", "PIL.Image", "image"
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SHARED_CONSTRAINTS,
        **PICTURE_CONSTRAINTS,
        "white_level": [POSITIVE, None],
    }

    def __init__(
        self,
        size: SizeLike = "auto",
        *,
        grey: bool = False,
        resize: str = "stretch",
        white_level: float | None = None,
        memmap_dir: FilePath | None = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.size = size
        self.grey = grey
        self.resize = resize
        self.white_level = white_level
        self.memmap_dir = memmap_dir
        self.n_threads = n_threads
        self.verbose = verbose

    def _fit(self, files: list[File]) -> None:
        sizes, are_deep = zip(*self._survey(_size_and_depth, files), strict=True)
        size = choose_size(self.size, sizes, _LONGEST_DEFAULT_SIDE)
        self.sample_shape_ = size if self.grey else (*size, 3)
        self.dtype_ = "float32" if 2 * sum(are_deep) > len(are_deep) else "uint8"

    def _reader(self) -> Callable[[str], Array]:
        return self._read

    def _read(self, path: str) -> Array:
        from PIL import ImageOps

        target = self.sample_shape_[0], self.sample_shape_[1]
        with _open(path) as image:
            if image.format in ("JPEG", "MPO"):
                image = _draft(image, scaled_size(_upright_size(image), target, self.resize))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            if _is_deep(image):
                levels = np.asarray(self._scaled(_deep_levels(image, self.white_level), target))
                levels = np.rint(levels).astype(np.uint8) if self.dtype_ == "uint8" else levels
                pixels = np.repeat(levels[..., None], 3, axis=2)
            else:
                small = self._scaled(_opaque(image), target)
                pixels = np.asarray(_to_srgb(small, image.info.get("icc_profile")))
        return finish(pixels, target, grey=len(self.sample_shape_) == 2)

    def _scaled(self, image: Image, target: Size) -> Image:
        from PIL import Image, ImageOps

        if image.size[::-1] == target:
            return image
        smooth = Image.Resampling.BILINEAR  # widened as it shrinks, so it does not alias
        if self.resize == "crop":  # at once: scaling all of a long strip first could fill memory
            return ImageOps.fit(image, target[::-1], smooth)
        size = scaled_size(image.size[::-1], target, self.resize)
        return image.resize(size[::-1], smooth, reducing_gap=_HEADROOM)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        """Pillow's settings are global, and importing some libraries makes it fill in cut files."""
        with super()._decoding():
            from PIL import Image, ImageFile

            wanted = (
                (Image, "MAX_IMAGE_PIXELS", MAX_PIXELS),
                (ImageFile, "LOAD_TRUNCATED_IMAGES", 0),
            )
            changes = [
                (module, name, value, getattr(module, name))
                for module, name, value in wanted
                if getattr(module, name) != value  # so only one of two threads restores it
            ]
            try:
                for module, name, value, _ in changes:
                    setattr(module, name, value)
                yield
            finally:
                for module, name, _, before in changes:
                    setattr(module, name, before)


@contextmanager
def _open(path: str) -> Iterator[Image]:
    from PIL import Image

    # A file object, not the path, or Pillow would map an uncompressed file in place of reading it.
    with open(path, "rb") as file:
        try:
            image = Image.open(file)
        except Image.UnidentifiedImageError:
            raise ValueError("it is not in an image format that Pillow knows") from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise ValueError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
        if image.format == "EPS":
            raise ValueError("PostScript is a program, and is not run. Convert it to PNG")
        check_pixels(image.height, image.width)
        yield image


def _is_sideways(image: Image) -> bool:
    # Pillow gives a TIFF's size upright already. Asking a PNG that shows no EXIF would decode it.
    if image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info):
        return False
    return image.getexif().get(_ORIENTATION_TAG) in _SIDEWAYS


def _upright_size(image: Image) -> Size:
    return image.size if _is_sideways(image) else image.size[::-1]


def _draft(jpeg: Image, size: Size) -> Image:
    """The image at up to an eighth of its size, which decodes several times sooner."""
    from PIL import Image

    width, height = size if _is_sideways(jpeg) else size[::-1]
    draft = jpeg.draft(None, (_HEADROOM * width, _HEADROOM * height))
    if draft is None or draft[1][2:] == jpeg.size:
        return jpeg
    # Its last row and column are only partly picture, which would shift the rest.
    return jpeg.resize(jpeg.size, Image.Resampling.BILINEAR, box=draft[1])


def _is_deep(image: Image) -> bool:
    return image.mode[0] in "IF"


def _size_and_depth(path: str) -> tuple[Size, bool]:
    with _open(path) as image:
        return _upright_size(image), _is_deep(image)


def _deep_levels(image: Image, white_level: float | None) -> Image:
    """A grey image of more than 8 bits as floats from 0 to 255. Pillow's conversion would clip."""
    from PIL import Image

    values = np.asarray(image)
    if not np.isfinite(values).all():
        raise ValueError("it has pixels that are NaN or infinite")
    if white_level is None:
        if image.mode == "I" and image.format not in ("PNG", "PPM"):
            raise ValueError("its signed or 32-bit pixels have no agreed white. Set white_level")
        white_level = 1 if image.mode == "F" else 2**16 - 1
    lowest, highest = values.min(), values.max()
    if lowest < -white_level / WHITE or highest > white_level * (1 + 1 / WHITE):
        raise ValueError(
            f"its values run from {lowest:g} to {highest:g}, outside 0 to {white_level:g}. "
            "Set white_level, or rescale the file"
        )
    levels = np.clip(values / np.float32(white_level / WHITE), 0, WHITE, dtype=np.float32)
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = WHITE
    return Image.fromarray(levels)


def _opaque(image: Image) -> Image:
    """The image on white, in a mode that can be scaled smoothly."""
    from PIL import Image

    if image.has_transparency_data:
        image = image.convert("RGBA")
        backdrop = Image.new("RGB", image.size, "white")
        backdrop.paste(image, mask=image)
        return backdrop
    if image.mode in ("RGB", "L", "CMYK"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _to_srgb(image: Image, profile: bytes | None) -> Image:
    if profile and (transform := _profile_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _profile_transform(profile: bytes, mode: str) -> ImageCmsTransform | None:
    """None for sRGB, and for a profile that is broken or of another mode, which viewers ignore."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in (source.profile.profile_description or ""):
            return None
        srgb, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE  # shared by threads
        return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=flags)
    except (OSError, ImageCms.PyCMSError):
        return None
