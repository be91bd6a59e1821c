"""DICOM files as scanners and archives save them."""

import json
import sys

import numpy as np
import pandas as pd
import pydicom
import pytest
from pydicom import encaps, uid

import wmmd
from wmmd._inputs.images import read_image
from wmmd.datasets import digits

SCAN = np.random.default_rng(0).integers(1, 2000, (40, 48))
SMALL = "--encoder", "resnet18.a1_in1k", "--size", 32


def scan(pixels=SCAN, counting="MONOCHROME2", kind=np.uint16, bits=12, **header):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels.astype(kind), counting, bits)
    dataset.update(header)
    return dataset


def saved(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def with_syntax(dataset, syntax):
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def run_length():
    dataset = scan()
    dataset.compress(uid.RLELossless)
    return dataset


def encapsulated(syntax, frame):
    dataset = with_syntax(scan(bits=16), syntax)
    dataset.PixelData = encaps.encapsulate([frame])
    dataset["PixelData"].is_undefined_length = True
    return dataset


def jpeg_2000():
    from imagecodecs import jpeg2k_encode

    return encapsulated(
        uid.JPEG2000Lossless, jpeg2k_encode(SCAN.astype(np.uint16), codecformat="j2k")
    )


def nested_rescale():
    rescale, group = pydicom.Dataset(), pydicom.Dataset()
    rescale.update({"RescaleSlope": 1, "RescaleIntercept": -1024})
    group.PixelValueTransformationSequence = [rescale]
    return scan(SCAN + 1024, SharedFunctionalGroupsSequence=[group], NumberOfFrames=1)


SAME_PICTURE = {
    "negative": lambda: scan(4095 - SCAN, "MONOCHROME1"),
    "negative in 16 bits": lambda: scan(65535 - SCAN, "MONOCHROME1", bits=16),
    "signed negative": lambda: scan(-1 - SCAN, "MONOCHROME1", np.int16),
    "intercept": lambda: scan(SCAN + 1024, RescaleSlope=1, RescaleIntercept=-1024),
    "slope": lambda: scan(2 * SCAN, RescaleSlope=0.5, RescaleIntercept=0),
    "signed": lambda: scan(SCAN - 1000, kind=np.int16, RescaleSlope=1, RescaleIntercept=1000),
    "windowed": lambda: scan(WindowCenter=100, WindowWidth=50),
    "nested rescale": nested_rescale,
    "run length": run_length,
    "JPEG 2000": jpeg_2000,
    "deflated": lambda: with_syntax(scan(), uid.DeflatedExplicitVRLittleEndian),
    "implicit": lambda: with_syntax(scan(), uid.ImplicitVRLittleEndian),
}


@pytest.mark.parametrize("name", SAME_PICTURE)
def test_every_way_of_saving_gives_the_same_picture(name, tmp_path):
    path = saved(SAME_PICTURE[name](), tmp_path / "1.2.840.77")
    assert (np.asarray(read_image(path))[..., 0] == np.rint(SCAN * 255 / 4095)).all()


def test_padding_is_black_and_colour_is_kept(tmp_path):
    padded = np.where(np.eye(*SCAN.shape), -2000, SCAN)
    path = saved(scan(padded, kind=np.int16, bits=16, PixelPaddingValue=-2000), tmp_path / "a")
    shades = np.asarray(read_image(path))[..., 0]
    assert (shades == np.rint(padded.clip(1) * 255 / 4095)).all()
    colours = np.dstack([SCAN % 256, SCAN // 8, 0 * SCAN])
    path = saved(scan(colours, "RGB", np.uint8, 8), tmp_path / "b")
    assert (np.asarray(read_image(path)) == colours).all()


def no_pixels():
    dataset = scan()
    del dataset.PixelData
    return dataset


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: scan(np.stack([SCAN] * 4)), "volume or a film of 4 frames"),
        (no_pixels, "has no pixels"),
        (lambda: encapsulated(uid.JPEGLSLossless, b"\xff\xd8.."), "codec.*JPEG-LS.*is missing"),
        (lambda: encapsulated(uid.MPEG2MPML, b"...."), "no codec.*MPEG2"),
        (lambda: encapsulated(uid.JPEG2000, b"nonsense"), "damaged"),
        (lambda: scan(Rows=50_000, Columns=50_000), "over 80,000,000 pixels"),
    ],
)
def test_what_can_not_be_read_is_refused_by_name(make, said, tmp_path):
    with pytest.raises(ValueError, match=f"(?s)odd.dcm.*{said}"):
        read_image(saved(make(), tmp_path / "odd.dcm"))


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole = saved(scan(), tmp_path / "a.dcm").read_bytes()
    for length in [*range(0, 700, 7), len(whole) - 10]:
        (tmp_path / "a.dcm").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="a.dcm"):
            read_image(tmp_path / "a.dcm")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """ROOT/label/file, with no extensions, and a patient's name and id in every path and header."""
    root = tmp_path_factory.mktemp("archive") / "scans"
    pixels, y, aux = (column[:160] for column in digits("validation", agreement=0.7))
    for k, picture in enumerate(pixels):
        values, patient = 16 * picture[1].numpy().astype(int), f"MRN{7700 + k // 2}"
        dataset = scan(4095 - values, "MONOCHROME1") if aux[k] else scan(values)
        dataset.update({"PatientID": patient, "PatientName": "Quux^Zebedee"})
        dataset.Manufacturer = "Acme" if aux[k] else "Borealis"
        saved(dataset, root / ("ill" if y[k] else "well") / f"Quux_{patient}_{k}")
    saved(no_pixels(), root / "DICOMDIR")
    return root


@pytest.mark.parametrize("unit", [("--unit", "patient id"), ()])
def test_a_fit_takes_header_fields_and_names_nobody(cli, archive, tmp_path, brief, unit):
    printed = cli("fit", archive, "--aux", "Manufacturer", *unit, *SMALL, "--out", tmp_path / "m")
    assert ("Rows with the same PatientID are kept together" in printed) == (not unit)
    metrics = json.loads((tmp_path / "m/metrics.json").read_text())
    assert {cell["aux"] for cell in metrics["models"]["auto"]["cells"]} == {"Acme", "Borealis"}
    assert ". Row " in (tmp_path / "m/report.html").read_text(encoding="utf-8")
    for path in (tmp_path / "m").glob("[!.]*"):
        assert not any(word in path.read_bytes() for word in (b"MRN77", b"Quux", b"Zebedee"))
    model = wmmd.load(tmp_path / "m")
    assert model.featuriser_.scale == (0, 4095)
    cli("predict", tmp_path / "m", archive, "--out", tmp_path / "p.csv")
    assert (pd.read_csv(tmp_path / "p.csv")["prediction"] == model.predict(archive)).all()


@pytest.mark.parametrize(
    ("aux", "said"),
    [
        ("PatientName", "identifies people"),
        ("StudyInstanceUID", "identifies people"),
        ("StationName", "no file has the field StationName"),
        ("scanner", "there is no column 'scanner'"),
    ],
)
def test_fields_that_can_not_be_the_aux(cli, archive, tmp_path, aux, said):
    files = sorted(archive.glob("*/*"))
    pd.DataFrame({"path": files, "y": [f.parent.name for f in files]}).to_csv(tmp_path / "t.csv")
    roles = "--image", "path", "--label", "y", "--aux", aux
    assert said in cli("fit", tmp_path / "t.csv", *roles, "--out", tmp_path / "m", status=1)


def test_a_scan_reads_the_device_and_names_nobody(cli, archive, tmp_path, brief):
    printed = cli("scan", archive, "--unit", "PatientID", *SMALL, "--out", tmp_path / "s")
    columns = json.loads((tmp_path / "s/scan.json").read_text())["columns"]
    assert {"Manufacturer", "PhotometricInterpretation", "brightness"} < {
        c["column"] for c in columns
    }
    cli("label", archive, *SMALL, "--n", 4, "--out", tmp_path / "l")
    pages = (
        printed
        + (tmp_path / "s/scan.html").read_text("utf-8")
        + (tmp_path / "l/rows.html").read_text("utf-8")
    )
    assert "MRN77" not in pages and "Quux" not in pages


def test_the_missing_extra_is_named(cli, archive, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    assert "wmmd[dicom]" in cli(
        "fit", archive, "--aux", "Manufacturer", "--out", tmp_path, status=1
    )
