"""DICOM files as scanners and archives save them."""

import json
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from pydicom import encaps, uid
from pydicom.data import get_testdata_file
from torch import nn
from torchvision.transforms import v2

import wmmd
from wmmd._inputs.dicom import Window
from wmmd._inputs.headers import identifies, may_show_a_name
from wmmd._inputs.images import Display, read_image
from wmmd.datasets import digits

SCAN = np.random.default_rng(0).integers(1, 2000, (40, 48))
SEEN = SCAN * 255 / 4095
BUNDLED = Path(get_testdata_file("CT_small.dcm", download=False)).parent
SMALL = "--encoder", "resnet18.a1_in1k", "--size", 32


def item(**fields):
    dataset = pydicom.Dataset()
    dataset.update(fields)
    return dataset


def scan(pixels=SCAN, counting="MONOCHROME2", kind=np.uint16, bits=12, **header):
    dataset = item(SOPClassUID=uid.ComputedRadiographyImageStorage, Modality="CR")
    dataset.set_pixel_data(pixels.astype(kind), counting, bits)
    dataset.update(header)
    return dataset


def ct(units, **header):
    header = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024} | header
    return scan(np.maximum(units + 1024, -32768), kind=np.int16, bits=16, **header)


def saved(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def seen(dataset, folder, display=None):
    return (display or Display()).show(saved(dataset, folder / "1.2.840.77")).picture


def with_syntax(dataset, syntax):
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def run_length():
    dataset = scan()
    dataset.compress(uid.RLELossless)
    return dataset


def encapsulated(syntax, frame, dataset=None):
    dataset = with_syntax(dataset or scan(), syntax)
    dataset.PixelData = encaps.encapsulate([bytes(frame)])
    dataset["PixelData"].is_undefined_length = True
    return dataset


def lossless_jpeg(values, predictor=1):
    return imagecodecs.jpeg8_encode(values, lossless=True, predictor=predictor, bitspersample=12)


def table(entries, first=0, bits=16, form="US"):
    entries, found = np.rint(entries).astype(int), item()
    found.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries), first, bits])
    stored = entries.tolist() if form == "US" else entries.astype(form).tobytes()
    found.add_new("LUTData", "US" if form == "US" else "OW", stored)
    return [found]


def nested():
    group = item(
        PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-1024)],
        FrameVOILUTSequence=[item(**WHOLE)],
    )
    return scan(SCAN + 1024, SharedFunctionalGroupsSequence=[group], NumberOfFrames=1)


WHOLE = {"WindowCenter": 2048, "WindowWidth": 4096}
WORDS, LEVELS = SCAN.astype(np.uint16), np.arange(4096)
SIGNED = ((SCAN - 2048) % 4096).astype(np.uint16)  # as a codec without signs holds them
SAME_PICTURE = {
    "16 bits": lambda: scan(16 * SCAN, bits=16),
    "signed": lambda: scan(SCAN - 2048, kind=np.int16),
    "negative": lambda: scan(4095 - SCAN, "MONOCHROME1"),
    "negative in 16 bits": lambda: scan(65535 - 16 * SCAN, "MONOCHROME1", bits=16),
    "negative, said twice": lambda: scan(
        4095 - SCAN, "MONOCHROME1", PresentationLUTShape="INVERSE"
    ),
    "negative by its shape": lambda: scan(4095 - SCAN, PresentationLUTShape="INVERSE"),
    "negative by a table": lambda: scan(4095 - SCAN, PresentationLUTSequence=table(LEVELS[::-1])),
    "negative, inverted last": lambda: scan(
        9095 - SCAN, "MONOCHROME1", bits=14, RescaleSlope=1, RescaleIntercept=-5000, **WHOLE
    ),
    "intercept": lambda: scan(SCAN + 1024, RescaleSlope=1, RescaleIntercept=-1024, **WHOLE),
    "slope": lambda: scan(2 * SCAN, RescaleSlope=0.5, RescaleIntercept=0, **WHOLE),
    "slope with no window": lambda: scan(RescaleSlope=3.5, RescaleIntercept=-70),
    "window": lambda: scan(SCAN + 20000, bits=16, WindowCenter=22048, WindowWidth=4096),
    "two windows": lambda: scan(bits=14, WindowCenter=[2048, 9], WindowWidth=[4096, 9]),
    "empty window": lambda: scan(WindowCenter=None, WindowWidth=None, RescaleSlope=None),
    "window of no width": lambda: scan(WindowCenter=0, WindowWidth=0),
    "window under 1": lambda: scan(RescaleSlope="1e-4", WindowCenter=0.20475, WindowWidth=0.4095),
    "modality table": lambda: scan(4095 - SCAN, ModalityLUTSequence=table(LEVELS[::-1], bits=12)),
    "modality table from below zero": lambda: scan(
        SCAN - 2048, kind=np.int16, ModalityLUTSequence=table(LEVELS, -2048, form="<u2")
    ),
    "VOI table before a window": lambda: scan(
        SCAN + 100,
        VOILUTSequence=table(16 * LEVELS, 100, form="<u2"),
        WindowCenter=9,
        WindowWidth=9,
    ),
    "VOI table after a rescale": lambda: scan(
        2 * SCAN, RescaleSlope=0.5, RescaleIntercept=0, VOILUTSequence=table(LEVELS, bits=12)
    ),
    "nested groups": nested,
    "run length": run_length,
    "lossless JPEG": lambda: encapsulated(uid.JPEGLosslessSV1, lossless_jpeg(WORDS)),
    "lossless JPEG, predictor 6": lambda: encapsulated(uid.JPEGLossless, lossless_jpeg(WORDS, 6)),
    "signed lossless JPEG": lambda: encapsulated(
        uid.JPEGLosslessSV1, lossless_jpeg(SIGNED), scan(kind=np.int16)
    ),
    "JPEG-LS": lambda: encapsulated(uid.JPEGLSLossless, imagecodecs.jpegls_encode(WORDS)),
    "JPEG 2000": lambda: encapsulated(
        uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode(WORDS, codecformat="j2k")
    ),
    "HTJ2K": lambda: encapsulated(
        uid.HTJ2KLossless, imagecodecs.htj2k_encode(WORDS, reversible=True)
    ),
    "deflated": lambda: with_syntax(scan(), uid.DeflatedExplicitVRLittleEndian),
    "implicit": lambda: with_syntax(scan(), uid.ImplicitVRLittleEndian),
}


@pytest.mark.parametrize("name", SAME_PICTURE)
def test_every_way_of_saving_gives_the_same_picture(name, tmp_path):
    np.testing.assert_allclose(seen(SAME_PICTURE[name](), tmp_path), SEEN, atol=0.08)


def test_lossy_12_bit_jpeg_and_tables_of_bytes(tmp_path):
    frame = imagecodecs.jpeg8_encode(WORDS, level=100, bitspersample=12)
    in_bytes = scan(VOILUTSequence=table(LEVELS * 255 / 4095, bits=8, form="u1"))
    for dataset in encapsulated(uid.JPEGExtended12Bit, frame), in_bytes:
        np.testing.assert_allclose(seen(dataset, tmp_path), SEEN, atol=0.51)


def test_a_sigmoid_window(tmp_path):
    dataset = scan(WindowCenter=900, WindowWidth=500, VOILUTFunction="SIGMOID")
    expected = 255 / (1 + np.exp(-4 * (SCAN - 900) / 500))
    np.testing.assert_allclose(seen(dataset, tmp_path), expected, atol=1e-3)


@pytest.mark.parametrize("counting", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("ends", [(-2000, -1990), (-1990, -2000)])
def test_padding_is_black_and_takes_no_part(tmp_path, counting, ends):
    is_padding = np.eye(*SCAN.shape, dtype=bool)
    dataset = scan(
        np.where(is_padding, -2000 + SCAN % 11, SCAN), counting, np.int16, 16, Modality="MR"
    )
    dataset.add_new("PixelPaddingValue", "SS", ends[0])
    dataset.add_new("PixelPaddingRangeLimit", "SS", ends[1])
    real = SCAN[~is_padding]
    expected = 255 * (SCAN - real.min()) / np.ptp(real)
    expected = 255 - expected if counting == "MONOCHROME1" else expected
    np.testing.assert_allclose(seen(dataset, tmp_path), expected * ~is_padding, atol=1e-3)


def test_a_film_that_overstates_its_bits_is_not_black(tmp_path):
    assert np.ptp(seen(scan(bits=16), tmp_path)) == pytest.approx(255)


def test_colour_is_kept_in_any_depth_and_byte_order(tmp_path):
    colours = np.dstack([SCAN % 256, SCAN // 8, 0 * SCAN])
    assert (seen(scan(colours, "RGB", np.uint8, 8), tmp_path) == colours).all()
    deep = seen(scan(256 * colours + 100, "RGB", bits=16), tmp_path)
    np.testing.assert_allclose(deep, (256 * colours + 100) / 257, atol=1e-3)
    for syntax, order in (uid.ExplicitVRLittleEndian, "<u2"), (uid.ExplicitVRBigEndian, ">u2"):
        dataset = with_syntax(scan(SCAN % 256, "PALETTE COLOR", np.uint8, 8), syntax)
        for colour in "Red", "Green", "Blue":
            dataset.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
            entries = (256 * np.arange(256)).astype(order).tobytes()
            dataset.add_new(f"{colour}PaletteColorLookupTableData", "OW", entries)
        np.testing.assert_allclose(seen(dataset, tmp_path)[..., 1], SCAN % 256, atol=1)


BROKEN = "JPEG2000-embedded-sequence-delimiter.dcm", "MR_truncated.dcm", "badVR.dcm"


def test_every_sound_file_that_comes_with_pydicom():
    pictures = 0
    for path in BUNDLED.glob("*.dcm"):
        try:
            assert path.name in BROKEN or np.ptp(read_image(path)) > 0
            pictures += 1
        except ValueError as error:
            assert "a volume" in str(error) or "no pixels" in str(error)
    assert pictures > 50


def no_pixels():
    dataset = scan()
    del dataset.PixelData
    return dataset


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: scan(np.stack([SCAN] * 4)), "volume or a film of 4 frames"),
        (no_pixels, "has no pixels"),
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
    assert model.featuriser_.display == Display()
    cli("predict", tmp_path / "m", archive, "--out", tmp_path / "p.csv")
    assert (pd.read_csv(tmp_path / "p.csv")["prediction"] == model.predict(archive)).all()


@pytest.mark.parametrize(
    ("aux", "said"),
    [
        ("PatientName", "identifies people"),
        ("StudyInstanceUID", "identifies people"),
        ("StudyDate", "identifies people"),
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


def test_an_audit_takes_header_fields(cli, archive, tmp_path):
    files = sorted(archive.glob("*/*"))
    makers = np.array([pydicom.dcmread(file).Manufacturer == "Acme" for file in files])
    table = pd.DataFrame({"path": files, "y": [int(f.parent.name == "ill") for f in files]})
    table["p"] = np.random.default_rng(0).normal(table["y"] + 3 * makers)
    table.to_csv(tmp_path / "t.csv", index=False)
    audit = "audit", tmp_path / "t.csv", "--image", "path", "--label", "y", "--score", "p"
    printed = cli(*audit, "--aux", "manufacturer", "--out", tmp_path / "a")
    assert "depend heavily on" in printed and "same PatientID" in printed
    assert "Acme" in (tmp_path / "a/report.html").read_text(encoding="utf-8")
    assert "identifies" in cli(*audit, "--aux", "PatientName", "--out", tmp_path / "b", status=1)
    table.assign(path=[file.name for file in files]).to_csv(tmp_path / "t.csv", index=False)
    assert "No such file" in cli(*audit, "--aux", "Manufacturer", "--out", tmp_path / "b", status=1)


def test_which_fields_identify():
    private = (
        "StudyDate AcquisitionTime ImageComments PatientBirthDate StudyDescription OperatorsName"
    )
    private += (
        " AccessionNumber RequestedProcedureID OtherPatientIDsSequence PatientAddress PixelData"
    )
    public = "SmokingStatus PregnancyStatus PatientSex EthnicGroup PatientWeight StationName KVP"
    public += " DeviceSerialNumber InstitutionName ViewPosition SOPClassUID PatientPosition"
    assert all(map(identifies, private.split())) and not any(map(identifies, public.split()))


@pytest.mark.parametrize(
    ("header", "is_shown"),
    [
        ({}, True),
        ({"Modality": "CT", "ImageType": ["ORIGINAL", "PRIMARY"]}, True),
        ({"BurnedInAnnotation": "YES"}, False),
        ({"Modality": "US"}, False),
        ({"Modality": "US", "BurnedInAnnotation": ""}, False),
        ({"Modality": "US", "BurnedInAnnotation": "NO"}, True),
        ({"Modality": "ES"}, False),
        ({"Modality": ""}, False),
        ({"SOPClassUID": uid.UltrasoundImageStorage}, False),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage}, False),
        ({"SOPClassUID": uid.MultiFrameTrueColorSecondaryCaptureImageStorage}, False),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "BurnedInAnnotation": "NO"}, True),
        ({"ConversionType": "DF"}, False),
        ({"Modality": "CT", "ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, False),
    ],
)
def test_which_pictures_may_be_shown(tmp_path, header, is_shown):
    assert may_show_a_name(saved(scan(**header), tmp_path / "a")) != is_shown


def test_no_page_shows_an_ultrasound(cli, tmp_path, brief):
    for k, pixels in enumerate(np.random.default_rng(0).integers(255, size=(80, 16, 16))):
        saved(
            scan(pixels, kind=np.uint8, bits=8, Modality="US", ViewPosition="AB"[k // 2 % 2]),
            tmp_path / f"us/{k % 2}/{k}",
        )
    cli(
        "fit",
        tmp_path / "us",
        "--aux",
        "ViewPosition",
        *SMALL,
        "--method",
        "plain",
        "--out",
        tmp_path / "m",
    )
    cli("label", tmp_path / "us", *SMALL, "--n", 4, "--out", tmp_path / "l")
    for page in "m/report.html", "l/rows.html":
        assert "image/jpeg" not in (tmp_path / page).read_text("utf-8")


@pytest.fixture
def heads(tmp_path):
    """Lesions of 3 HU. One file pads without saying so, and three ask for a window for bone."""
    y = np.arange(60) % 2
    for k in range(60):
        units = np.full((32, 32), 35 + 3 * y[k])
        units[0, :3] = -32768 if k == 7 else -1000, 3000, k
        window = {"WindowCenter": 600 if k < 3 else 40, "WindowWidth": 3000 if k < 3 else 80}
        saved(ct(units, **window), tmp_path / f"heads/{k // 2 % 2}/{y[k]}/{k}")
    files = sorted(tmp_path.glob("heads/*/*/*"))
    return files, [int(file.parent.name) for file in files]


class Last(nn.Module):
    def forward(self, pixels):
        return pixels[:, :, -1, -1]


def test_ct_shares_one_window_which_is_stored(heads, tmp_path, brief):
    model = wmmd.InvariantClassifier("plain", encoder=Last(), image_size=32).fit(*heads)
    assert model.score(*heads) == 1 and "centre 40 and width 80" in " ".join(model.notes_)
    model.save(tmp_path / "m")
    loaded = wmmd.load(tmp_path / "m", encoder=Last())
    assert loaded.featuriser_.display == Display(Window(40, 80)) and loaded.window is None
    lung = ct(np.full((32, 32), 38), WindowCenter=-600, WindowWidth=1500)
    assert loaded.predict([saved(lung, tmp_path / "new")]) == 1


def test_only_hounsfield_units_take_the_shared_window(tmp_path):
    display = Display(Window(40, 80))
    scout = ct(SCAN, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **WHOLE)
    for dataset in scan(), scout:
        np.testing.assert_allclose(seen(dataset, tmp_path, display), SEEN, atol=0.08)
    np.testing.assert_allclose(
        seen(ct(SCAN % 80), tmp_path, display), SCAN % 80 * 255 / 79, atol=1e-3
    )


@pytest.mark.parametrize("words", [["lung"], ["-600", "1500"]])
def test_a_window_can_be_chosen(cli, heads, tmp_path, brief, words):
    cli(
        "fit",
        tmp_path / "heads",
        *SMALL,
        "--method",
        "plain",
        "--window",
        *words,
        "--out",
        tmp_path / "m",
    )
    model = wmmd.load(tmp_path / "m")
    assert model.window == model.featuriser_.display.window == (-600, 1500)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"window": "liver"}, "a centre and a width"),
        ({"window": 40}, "a centre and a width"),
        ({"window": (40, 0)}, "a centre and a width"),
        ({"window": "lung", "encoder": None}, "needs an encoder"),
        ({"window": "lung"}, "window is for CT.*there are none"),
    ],
)
@pytest.mark.parametrize("kind", [wmmd.InvariantClassifier, wmmd.InvariantRegressor])
def test_a_window_that_can_not_be_used(archive, options, said, kind):
    files = sorted(archive.glob("*/*"))
    y = np.arange(160) % 2 if kind is wmmd.InvariantClassifier else np.linspace(0, 1, 160)
    with pytest.raises(ValueError, match=said):
        kind("plain", **{"encoder": Last()} | options).fit(files, y, units=False)


def test_each_file_is_decoded_once_and_then_never(heads, tmp_path, brief, decoded, monkeypatch):
    monkeypatch.setenv("WMMD_CACHE", str(tmp_path))
    model = wmmd.InvariantClassifier("plain", encoder="resnet18.a1_in1k", image_size=32)
    model.fit(*heads).fit(*heads).predict(heads[0])
    assert sorted(decoded) == heads[0]
    model.set_params(window="bone").fit(*heads)
    assert len(decoded) == 2 * len(heads[0])


@pytest.mark.parametrize("augment", ["auto", v2.ColorJitter(brightness=0.01)])
def test_a_fine_tune_sees_floats_and_its_copies_share_one_decoding(heads, brief, decoded, augment):
    class Seeing(nn.Conv2d):
        shades = []

        def forward(self, pixels):
            Seeing.shades += (pixels[:, 0, -1, -1] * 0.229 + 0.485).tolist() * self.training
            return super().forward(pixels)

    model = wmmd.InvariantClassifier("plain", encoder=Seeing(3, 2, 32), image_size=32, epochs=1)
    model.set_params(finetune=True, augment=augment).fit(*heads)
    assert Seeing.shades and 0.43 < min(Seeing.shades) < max(Seeing.shades) < 0.49
    featuriser = model.featuriser_.tuned([model.featuriser_.network.state_dict()] * 3)
    decoded.clear()
    assert featuriser.transform(heads[0]).shape == (60, 6) and sorted(decoded) == heads[0]
    assert featuriser.raw(heads[0]).dtype == torch.float32


@pytest.mark.filterwarnings("ignore:These rows differ")
def test_a_model_of_format_8_reads_as_it_did(tmp_path, monkeypatch):
    monkeypatch.setenv("WMMD_CACHE", str(tmp_path))
    stored = Path(__file__).parent / "dicom_format_8"
    files = [BUNDLED / name for name in pd.read_csv(stored / "expected.csv")["file"]]
    for name in "scale", "no_scale":
        model = wmmd.load(stored / name).set_params(allow_mismatch=True)
        wmmd.InvariantClassifier("plain", encoder=model.encoder, image_size=32).fit(
            files * 8, [0, 1] * 4 * len(files), units=False
        )
        model.save(tmp_path / name)
        for own in model, wmmd.load(tmp_path / name):
            expected = pd.read_csv(stored / "expected.csv")[name]
            np.testing.assert_allclose(own.decision_function(files), expected, atol=1e-3)
