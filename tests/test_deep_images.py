"""One value is one grey, whatever else is in its picture and however the file stores it."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch import nn

import wmmd
from wmmd._inputs.backbones import load_backbone
from wmmd._inputs.feature_cache import fit_display, image_features
from wmmd._inputs.images import Display, read_image

TWELVE_BITS = np.linspace(0, 4095, 96).astype(np.uint16).reshape(8, 12)
COLOUR = np.dstack([TWELVE_BITS, TWELVE_BITS[::-1], TWELVE_BITS[:, ::-1]])
OPAQUE = np.full_like(TWELVE_BITS, 65535)


def png(pixels, *extra):
    """A 16-bit PNG, which Pillow can't write in colour. Each row is stored less the one above."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, bands = pixels.shape
    rows = pixels.astype(">u2").reshape(height, -1).view(np.uint8)
    filtered = np.insert(np.diff(rows, axis=0, prepend=0 * rows[:1]), 0, 2, axis=1)
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    chunks = (b"IHDR", header), *extra, (b"IDAT", zlib.compress(filtered.tobytes())), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*part) for part in chunks)


def tiff(pixels, order="<", photometric=2, deflate=False):
    height, width, bands = np.atleast_3d(pixels).shape
    data = pixels.astype(order + "u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: photometric}
    tags |= {273: 8 + 2 + 9 * 12 + 4, 277: bands, 278: height, 279: len(data)}
    entries = [struct.pack(order + "HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items()]
    start = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, 8, len(tags))
    return start + b"".join(entries) + bytes(4) + data


FILES = {
    "RGB PNG": (png(COLOUR), COLOUR),
    "RGBA PNG": (png(np.dstack([COLOUR, OPAQUE])), COLOUR),
    "grey and alpha PNG": (png(np.dstack([TWELVE_BITS, OPAQUE])), TWELVE_BITS),
    "RGB TIFF": (tiff(COLOUR), COLOUR),
    "big-endian RGB TIFF": (tiff(COLOUR, ">"), COLOUR),
    "deflated RGB TIFF": (tiff(COLOUR, deflate=True), COLOUR),
    "deflated big-endian RGB TIFF": (tiff(COLOUR, ">", deflate=True), COLOUR),
    "big-endian grey TIFF": (tiff(TWELVE_BITS, ">", 1), TWELVE_BITS),
    "WhiteIsZero in 12 bits": (tiff(4095 - TWELVE_BITS, photometric=0), TWELVE_BITS),
    "WhiteIsZero in 16 bits": (tiff(65535 - 16 * TWELVE_BITS, photometric=0), TWELVE_BITS),
}


@pytest.mark.parametrize("data, seen", FILES.values(), ids=FILES)
def test_deep_files_look_as_they_should(tmp_path, data, seen):
    (tmp_path / "scan").write_bytes(data)
    found = np.asarray(read_image(tmp_path / "scan"))
    assert np.abs(found - np.atleast_3d(seen) / 4095 * 255).max() <= 1


def test_deep_colour_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "ink.tif").write_bytes(tiff(np.dstack([COLOUR, OPAQUE]), photometric=5))
    with pytest.raises(ValueError, match="ink.tif: 16-bit colour is read only as"):
        read_image(tmp_path / "ink.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_colour_is_turned_upright(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    (tmp_path / "deep.png").write_bytes(png(COLOUR, (b"eXIf", exif.tobytes()[6:])))
    shallow = Image.fromarray(np.rint(COLOUR / 4095 * 255).astype(np.uint8))
    shallow.save(tmp_path / "shallow.png", exif=exif)
    deep, expected = (read_image(tmp_path / name) for name in ("deep.png", "shallow.png"))
    np.testing.assert_array_equal(deep, expected)


@pytest.mark.parametrize("data", [png(COLOUR), tiff(COLOUR)], ids=["PNG", "TIFF"])
def test_deep_colour_that_is_cut_short_is_named(tmp_path, data):
    (tmp_path / "scan").write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(ValueError, match="cannot read image .*scan"):
        read_image(tmp_path / "scan")


def scan(path, level, brightest):
    pixels = np.full((8, 8), level, np.uint16)
    pixels[0, 0] = brightest
    Image.fromarray(pixels).save(path)
    return path


class Corner(nn.Module):
    """Sees only the pixel that is farthest from the brightest."""

    def forward(self, pixels):
        return pixels[:, :, -1, -1]


def test_one_scale_is_learnt_and_stored(tmp_path, brief):
    y, aux = np.arange(80) % 2, np.arange(80) // 2 % 2
    files = [scan(tmp_path / f"{k}.png", 300 + 700 * y[k], 1000 + 3000 * aux[k]) for k in range(80)]
    model = wmmd.InvariantClassifier("plain", encoder=Corner(), image_size=8).fit(files, y, aux)
    model.save(tmp_path / "model")
    loaded = wmmd.load(tmp_path / "model", encoder=Corner())
    expected = model.predict_proba(files[1:2])
    for brightest in (1000, 2000, 4095):
        found = loaded.predict_proba([scan(tmp_path / "new.png", 1000, brightest)])
        np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(ValueError, match="clipped on the scale of 0 to 4095.*new.png"):
        loaded.predict([scan(tmp_path / "new.png", 16000, 64000)])


def test_the_cache_keeps_scales_apart(tmp_path):
    backbone, files = load_backbone("resnet18.a1_in1k", 32), [scan(tmp_path / "a.png", 900, 1000)]
    dark, bright, own = (
        image_features(files, [backbone], Display(scale=scale), tmp_path).features
        for scale in ((0, 4095), (0, 1023), None)
    )
    assert not torch.allclose(dark, bright) and torch.equal(bright, own)


@pytest.mark.parametrize("count", [3, 40, 300])
@pytest.mark.parametrize(
    ("kind", "odd", "expected"),
    [
        ("u2", 65535, (0, 4095)),
        ("u2", 4100, (0, 4095)),
        ("i4", -32768, (0, 4095)),
        ("f4", 1e9, (0, 4095)),
    ],
)
def test_no_single_file_sets_the_scale(kind, odd, expected, count):
    pictures = [TWELVE_BITS.astype(kind) for _ in range(count)]
    pictures[1][0, 0] = odd
    assert fit_display(list(map(Image.fromarray, pictures)), Display()).scale == expected


def test_a_finding_under_one_grey_level_is_seen_and_an_odd_file_is_named(tmp_path, brief):
    y = np.arange(80) % 2
    files = [scan(tmp_path / f"{k}.png", 2056 + 4 * y[k], 4000 + k) for k in range(80)]
    scan(files[7], 2060, 65535)
    with pytest.warns(UserWarning, match="1 of 80 images are clipped.*7.png"):
        model = wmmd.InvariantClassifier("plain", encoder=Corner(), image_size=8).fit(files, y)
    assert model.score(files[8:], y[8:]) == 1


def test_a_cached_prediction_is_checked_and_decodes_nothing(tmp_path, brief, decoded):
    y = np.arange(40) % 2
    files = [scan(tmp_path / f"{k}.png", 300 + 700 * y[k], 4000 + k) for k in range(40)]
    model = wmmd.InvariantClassifier("plain", encoder="resnet18.a1_in1k", image_size=32)
    model.fit(files, y)
    decoded.clear()
    model.fit(files, y).predict(files)
    for _ in range(2):
        with pytest.raises(ValueError, match="clipped.*new.png"):
            model.predict([scan(tmp_path / "new.png", 16000, 64000)])
    assert decoded == [tmp_path / "new.png"]


def test_a_given_window_is_the_scale_and_is_not_warned_of(tmp_path, brief, recwarn):
    y = np.arange(40) % 2
    files = [scan(tmp_path / f"{k}.png", 32768 + 40 * y[k], 36000 + k) for k in range(40)]
    model = wmmd.InvariantClassifier("plain", encoder=Corner(), image_size=8, window=(32808, 80))
    assert model.fit(files, y).featuriser_.scale == (32768, 32848) and model.score(files, y) == 1
    assert not [warning for warning in recwarn if "scale" in str(warning.message)]
