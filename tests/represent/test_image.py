import io
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, ImageFile

from tensorae.represent import ImageTensorizer


@pytest.fixture
def save(tmp_path):
    def write(image, name="image.png", **options):
        path = tmp_path / name
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
        return path

    return write


def read(path, **options):
    return ImageTensorizer(**options).fit_transform([path])[0]


@pytest.mark.parametrize("name", ["a.png", "a.bmp", "a.tif", "a.ppm", "a.webp", "a.tga"])
def test_lossless_files_give_their_pixels(save, photo, name):
    result = read(save(photo, name, lossless=True))
    assert result.dtype == np.uint8
    assert_array_equal(result, photo)


def test_grey_uses_the_papers_weights(save, rng):
    pixels = rng.integers(256, size=(20, 30, 3), dtype=np.uint8)
    red, green, blue = np.moveaxis(pixels, -1, 0)
    expected = 0.299 * red + 0.587 * green + 0.114 * blue
    assert_allclose(read(save(pixels), grey=True), expected, atol=0.501)


def test_the_default_size_is_the_median_and_bounded(save):
    sizes = (10, 20), (300, 600), (400, 2000)
    paths = [save(np.full((*size, 3), 77, np.uint8), f"{size[0]}.png") for size in sizes]
    assert_array_equal(ImageTensorizer().fit_transform(paths), np.full((3, 64, 128, 3), 77))


def test_crop_and_pad_keep_proportions(save):
    pixels = np.zeros((20, 60), np.uint8)
    pixels[:, 16:44] = 100
    assert_array_equal(
        read(save(pixels), size=10, grey=True, resize="crop"), np.full((10, 10), 100)
    )
    padded = read(save(pixels), size=(30, 60), grey=True, resize="pad")
    assert_array_equal(padded, np.pad(pixels, [(5, 5), (0, 0)], constant_values=255))


@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
def test_a_thin_strip(save, resize):
    assert read(save(np.full((1, 50_000), 9, np.uint8)), size=64, resize=resize).min() == 9


def test_shrinking_does_not_alias(save):
    stripes = np.tile(np.array([0, 255], np.uint8), (300, 150))
    assert_allclose(read(save(stripes), size=23), 127.5, atol=8)


@pytest.mark.parametrize("size", ["auto", (13, 17)])
@pytest.mark.parametrize(
    ("mode", "name"), [("P", "a.png"), ("P", "a.gif"), ("RGBA", "a.png"), ("CMYK", "a.tif")]
)
def test_modes_agree(save, photo, mode, name, size):
    palette = Image.fromarray(photo).quantize(200)
    plain = palette.convert("RGB")
    other = palette if mode == "P" else plain.convert(mode)
    assert_allclose(read(save(other, name), size=size), read(save(plain), size=size), atol=1)


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "L"])
def test_a_large_jpeg_matches_its_full_decoding(save, photo, mode):
    large = Image.fromarray(photo).resize((1001, 755), Image.Resampling.BICUBIC).convert(mode)
    jpeg = save(large, "a.jpg", quality=95)
    with Image.open(jpeg) as decoded:
        assert_allclose(read(jpeg, size=40), read(save(decoded.convert("RGB")), size=40), atol=3)


def test_transparency_is_laid_on_white(save, photo):
    alpha = np.tile(np.array([0, 51, 255], np.uint8), (36, 16))[..., None]
    expected = photo * (alpha / 255) + (255 - alpha)
    assert_allclose(read(save(np.dstack([photo, alpha]))), expected, atol=1)
    palette = Image.fromarray(np.array([[0, 90]], np.uint8)).convert("P")
    assert_array_equal(read(save(palette, transparency=0), grey=True), [[255, 90]])


@pytest.mark.parametrize(
    ("name", "dtype", "factor"),
    [("a.png", "u2", 257), ("a.tif", ">u2", 257), ("a.pgm", "u2", 257), ("a.tif", "f4", 1 / 255)],
)
def test_deep_grey_matches_eight_bits(save, photo, name, dtype, factor):
    grey = photo[..., 2]
    paths = [save(grey, "plain.png"), save((grey * float(factor)).astype(dtype), name)]
    plain, deep = ImageTensorizer().fit_transform(paths)
    assert_array_equal(deep, plain)


def test_deep_grey_keeps_its_fine_levels(save):
    dim = np.arange(200, dtype=np.uint16).reshape(10, 20)
    assert_allclose(read(save(dim), grey=True), dim / 257, rtol=1e-5)
    assert_allclose(read(save(dim), grey=True, white_level=4095), dim * (255 / 4095), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_unknown_white_is_asked_for(save, photo, refusal, dtype):
    path = save(photo[..., 0].astype(dtype), "a.tif")
    assert "white_level" in refusal(ImageTensorizer().fit([path]), path)
    assert_allclose(read(path, grey=True, white_level=255), photo[..., 0], rtol=1e-6)


STORED_FOR_ORIENTATION = {
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", STORED_FOR_ORIENTATION)
def test_exif_turns_an_image_upright(save, photo, orientation, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100, "subsampling": 0} if name == "a.jpg" else {"lossless": True}
    path = save(STORED_FOR_ORIENTATION[orientation](photo), name, exif=exif, **options)
    assert_allclose(read(path), photo, atol=4 if name == "a.jpg" else 0)


def test_a_large_jpeg_is_turned_too(save, photo):
    exif = Image.Exif()
    exif[0x0112] = 6
    large = np.asarray(Image.fromarray(photo).resize((1001, 755), Image.Resampling.BICUBIC))
    turned = save(np.rot90(large), "a.jpg", exif=exif, quality=95)
    assert_allclose(read(turned), read(save(large)), atol=3)


def test_a_colour_profile_is_applied(save, photo):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert_allclose(read(save(photo[..., ::-1], icc_profile=swapped)), photo, atol=1)
    assert_array_equal(read(save(photo, icc_profile=b"broken")), photo)


@pytest.mark.parametrize("extension", ["png", "jpg", "bmp", "tif", "gif", "webp", "ppm"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_file_is_refused(save, rng, refusal, monkeypatch, extension):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    path = save(rng.integers(256, size=(64, 64), dtype=np.uint8), f"a.{extension}")
    tensorizer = ImageTensorizer().fit([path])
    path.write_bytes(path.read_bytes()[:-500])
    refusal(tensorizer, path)
    assert ImageFile.LOAD_TRUNCATED_IMAGES is True


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("side", "cause"), [(14_200, "truncated"), (17_000, "limit"), (10**5, "limit")]
)
def test_the_pixel_limit_is_read_from_the_header(save, refusal, side, cause):
    path = save(Image.new("1", (8, 8)))
    tensorizer, limit = ImageTensorizer().fit([path]), Image.MAX_IMAGE_PIXELS
    content = io.BytesIO(path.read_bytes())
    header = b"IHDR" + struct.pack(">II", side, side) + content.getvalue()[24:29]
    content.seek(12)
    content.write(header + struct.pack(">I", zlib.crc32(header)))
    path.write_bytes(content.getvalue()[:45])
    assert cause in refusal(tensorizer, path)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_postscript_is_not_run(save, photo, refusal):
    assert "PostScript" in refusal(ImageTensorizer().fit([save(photo)]), save(photo, "a.eps"))


@pytest.mark.parametrize("size", [(0, 4), (3, 4, 3), (2.5, 4), 0, "large"])
def test_a_bad_size(save, photo, size):
    with pytest.raises(ValueError, match="size"):
        read(save(photo), size=size)
