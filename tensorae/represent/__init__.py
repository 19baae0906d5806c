"""Files as tensors (section 2.1 of the first paper). Decoders are imported when first used."""

from ._audio import AudioTensorizer
from ._fusion import FusedTensorizer, fuse
from ._image import ImageTensorizer
from ._video import VideoTensorizer
from ._xml import XMLTensorizer

__all__ = [
    "AudioTensorizer",
    "FusedTensorizer",
    "ImageTensorizer",
    "VideoTensorizer",
    "XMLTensorizer",
    "fuse",
]
