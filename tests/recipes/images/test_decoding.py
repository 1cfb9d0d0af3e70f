import io
import struct
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import workbench as wb
from workbench.recipes.images import MINIATURE, Batches, batches
from workbench.recipes.images.decoding import centre, decode, random_crop
from workbench.recipes.images.folder import Picture
from workbench.recipes.mask_rcnn.data.pictures import picture

CORNERS = np.array([[(220, 30, 30), (30, 220, 30)], [(30, 30, 220), (220, 220, 30)]], np.uint8)
UPRIGHT = CORNERS.repeat(48, 0).repeat(32, 1)
# UPRIGHT as an iPhone stores it: on its side, with the turn both in the container and in EXIF.
HEIC = Path(__file__).parents[2] / "fixtures" / "pictures" / "turned.heic"


def assert_corners(path, expected=CORNERS):
    np.testing.assert_allclose(centre(path, 16)[3::9, 3::9].astype(int), expected, atol=8)


def saved(path, image, **options):
    image.save(path, **options)
    return path


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *[("a.jpg", mode) for mode in ("RGB", "CMYK")],
        *[("a.png", mode) for mode in ("RGB", "RGBA", "P")],
        *[(name, "RGB") for name in ("a.webp", "a.bmp", "a.ppm")],
        ("a.gif", "P"),
        ("a.tif", "CMYK"),
    ],
)
def test_colours_survive_each_format_and_mode(tmp_path, name, mode):
    image = Image.fromarray(UPRIGHT)
    image = image.quantize(4) if mode == "P" else image.convert(mode)
    assert_corners(saved(tmp_path / name, image, quality=98))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, UPRIGHT[:, ::-1]), (4, UPRIGHT[::-1]), (5, UPRIGHT.swapaxes(0, 1))]
    + [(7, UPRIGHT[::-1, ::-1].swapaxes(0, 1))]
    + [(tag, np.rot90(UPRIGHT, turns)) for tag, turns in ((6, 1), (3, 2), (8, 3))],
    ids=lambda value: str(value) if isinstance(value, int) else "",
)
def test_a_photograph_is_turned_upright(tmp_path, suffix, orientation, stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert_corners(saved(tmp_path / f"a.{suffix}", Image.fromarray(stored), exif=exif))


@pytest.mark.parametrize("mode", ["L", "I;16", "RGB", "RGBA"])
@pytest.mark.parametrize(("orientation", "turns"), [(6, 1), (8, 3)])
def test_a_tiff_on_its_side_keeps_its_pixels(tmp_path, mode, orientation, turns):
    grey = np.linspace(0, 255, 96).astype(np.uint8).reshape(8, 12)
    stored = np.rot90(grey, turns)
    image = Image.fromarray(stored).convert(mode)
    path = saved(tmp_path / "a.tif", image, tiffinfo={ExifTags.Base.Orientation: orientation})
    np.testing.assert_array_equal(np.asarray(decode(path, 8))[..., 0], grey)
    for stated, expected in ((None, grey), (grey.shape, grey), (stored.shape, stored)):
        height, width, pixels = picture(path, stated)
        assert (height, width) == expected.shape
        np.testing.assert_array_equal(pixels()[..., 0], expected)


def test_a_tag_of_the_wrong_type_does_not_cost_the_photograph(tmp_path):
    orientation = struct.pack(">HHIHH", ExifTags.Base.Orientation, 3, 1, 6, 0)
    resolution_as_text = struct.pack(">HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\2" + orientation + resolution_as_text + bytes(4)
    assert_corners(saved(tmp_path / "a.jpg", Image.fromarray(np.rot90(UPRIGHT)), exif=exif))


def test_a_heic_is_turned_once_whatever_its_name(tmp_path):
    assert decode(HEIC, 64).size == (64, 96)
    (tmp_path / "a.jpg").write_bytes(HEIC.read_bytes())
    assert_corners(tmp_path / "a.jpg")


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65535)])
def test_grey_keeps_its_shades_at_any_depth(tmp_path, dtype, white):
    shades = np.array([[0, 0.2], [0.6, 1]])
    image = Image.fromarray((shades * white).astype(dtype).repeat(32, 0).repeat(32, 1))
    assert_corners(saved(tmp_path / "a.png", image), np.dstack([shades * 255] * 3))


@pytest.mark.parametrize(("mode", "ink"), [("RGBA", 0), ("RGBA", 255), ("LA", 0)])
def test_a_drawing_that_is_only_in_the_alpha_channel_shows(tmp_path, mode, ink):
    pixels = np.full((32, 32, len(mode)), ink, np.uint8)
    pixels[:16, :, -1], pixels[16:, :, -1] = 255, 0
    path = saved(tmp_path / "a.png", Image.fromarray(pixels))
    assert_corners(path, [[[ink] * 3] * 2, [[128] * 3] * 2])


def test_a_large_jpeg_is_shrunk_as_it_is_read_but_no_crop_is_enlarged(tmp_path):
    path = saved(tmp_path / "a.jpg", Image.fromarray(UPRIGHT.repeat(8, 0).repeat(8, 1)))
    assert decode(path, 64).size == (128, 192)  # At 64 x 96, a crop would have 40 pixels.


def test_crops_follow_their_seed_and_half_are_mirrored(tmp_path):
    ramp = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (48, 1))
    path = saved(tmp_path / "a.png", Image.fromarray(ramp))
    crops = [random_crop(path, 8, seed) for seed in range(40)]
    np.testing.assert_array_equal(random_crop(path, 8, 3), crops[3])
    assert len({crop.tobytes() for crop in crops}) == 40
    assert 12 < sum(crop[0, 0, 0] > crop[0, -1, 0] for crop in crops) < 28


@pytest.mark.parametrize(
    ("size", "words"),
    [((9000, 9000), "over the limit"), ((60000, 60000), "over the limit"), ((1, 90), "under the")],
)
def test_a_size_is_refused_from_the_header_alone(tmp_path, size, words):
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "PNG")
    data = bytearray(file.getvalue())
    data[16:24] = struct.pack(">II", *size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(wb.DataError, match=rf"a\.png .*{words}"):
        decode(tmp_path / "a.png", 16)


def test_batches_are_decoded_ahead_but_only_two(monkeypatch):
    decoded, third_is_done = [], threading.Event()

    def fake(path, size):
        decoded.append(path)
        if len(decoded) == 24:
            third_is_done.set()
        return np.zeros((size, size, 3), np.uint8)

    monkeypatch.setattr(batches, "centre", fake)
    stream = iter(Batches([Picture(number, 0, "") for number in range(800)], MINIATURE))
    next(stream)
    assert third_is_done.wait(60)
    assert sorted(decoded) == list(range(24))


def test_each_pass_has_every_picture_with_its_label_in_a_new_order(tmp_path):
    pictures = [
        Picture(saved(tmp_path / f"{n}.png", Image.new("L", (20 + n, 20), n)), n, "")
        for n in range(19)
    ]

    def one_pass(source):
        pixels, labels = map(np.concatenate, zip(*source, strict=True))
        np.testing.assert_array_equal(pixels.mean(axis=(1, 2, 3)), labels)
        assert sorted(labels) == list(range(19))
        return list(labels)

    shuffled = Batches(pictures, MINIATURE, seed=1)
    first = one_pass(shuffled)
    assert one_pass(shuffled) != first == one_pass(Batches(pictures, MINIATURE, seed=1))
    assert one_pass(Batches(pictures, MINIATURE)) == list(range(19))
