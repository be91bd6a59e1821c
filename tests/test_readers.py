import csv
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from wmmd._inputs import images, tables
from wmmd._inputs.tables import find_column, folder_table, read_table
from wmmd._inputs.values import decimal_mark, numbers

LABELS = ["NA", "007", "Zürich", "a, b", 'say "hi"', "x;y", "<b>", "=1+1", "None", "two\nlines"]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(
        st.tuples(st.sampled_from(LABELS), st.none() | st.integers(-(10**8), 10**8)),
        min_size=1,
        max_size=12,
    ),
    form=st.sampled_from(["csv", "csv", "csv.gz", "xlsx", "parquet", "jsonl"]),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    header=st.sampled_from([str, str.upper, " {} ".format]),
    flags=st.tuples(*[st.booleans()] * 5),
)
def test_tables_read_back(
    tmp_path_factory, rows, form, delimiter, encoding, newline, header, flags
):
    comma, grouped, title, blanks, padded = flags
    path = tmp_path_factory.mktemp("table") / f"t.{form}"
    names, doses = [name for name, _ in rows], [np.nan if n is None else n / 100 for _, n in rows]

    def written(dose):
        text = "" if np.isnan(dose) else format(dose, ",.2f" if grouped else ".2f")
        return text.translate(str.maketrans(".,", ",.")) if comma else text

    lines = [[header("Kind"), header("Dose")]]
    for name, dose in zip(names, doses, strict=True):
        lines += [[f" {name} " if padded else name, written(dose)], *[["", ""]] * blanks]
    lines = [["Export of 3 May"], []] * title + lines
    frame = pd.DataFrame({header("Kind"): names, header("Dose"): doses})
    if form == "parquet":
        frame.to_parquet(path)
    elif form == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif form == "xlsx":
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append(line)
        for cell in (cell for row in book.active for cell in row if cell.value):
            cell.data_type = "s"
        book.save(path)
    else:
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows(lines)
        data = text.getvalue().encode(encoding)
        path.write_bytes(gzip.compress(data) if form == "csv.gz" else data)

    table = read_table(path, ["kind"])
    assert table[find_column(table, "kind")].tolist() == names
    np.testing.assert_array_equal(
        numbers(table[find_column(table, "dose")], decimal_mark(table)), doses
    )


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "is empty"),
        (b"a,b\n", "no rows under its header"),
        (b"a,a\n1,2\n", "more than one column named 'a'"),
        (b"a,b\n1,2\n3,4,5\n6,7\n", "row 3 .* has 3 cells"),
        (b'a,b\n1,"2\n3,4\n', "cannot read the table"),
        (b"PK\3\4 not a workbook", "cannot read the table"),
        (gzip.compress(b"a,b\n" + b"1,2\n" * 99, mtime=0)[:-9], "gzip file .* cut short"),
        (b'{"a": 1}\n{"a": \n', "line 2"),
        (b"\xfd7zXZ\0", "compressed with xz"),
        (b"a,b\n" + b"1,2\n" * 99 + b"3,\0x\n\n", "is not text"),
        (b"PAR1 cut short", "cannot read the table"),
        (b"\x80\x04\x95\0\0\0 a pickle", "is not text"),
    ],
)
def test_bad_tables_are_refused(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path / "t.csv")


@pytest.mark.parametrize("word", ["Muë Fîgâ-Voçgôtâ", "慈跋酒蕾", "Mada 👩‍🎨 ✅"])
def test_utf_8_is_never_taken_for_another_encoding(tmp_path, word):
    (tmp_path / "t.csv").write_text("site,dose\n" + f"{word},1.5\nwell,2\n" * 30, "utf-8")
    assert set(read_table(tmp_path / "t.csv")["site"]) == {word, "well"}


def test_short_rows_keep_their_places(tmp_path):
    text = 'Title\n\na, b, c\n1\n\n2, "x, y", z\n3, "u", "v"\n4,"two\nlines"\n5,p,q,,\n6,r,s'
    (tmp_path / "t.csv").write_text(text)
    assert read_table(tmp_path / "t.csv", ["a"]).to_dict("list") == {
        "a": list("123456"),
        "b": ["", "x, y", "u", "two\nlines", "p", "r"],
        "c": ["", "z", "v", "", "q", "s"],
    }


@pytest.mark.parametrize("place", ["this sheet", "another"])
def test_a_stray_cell_costs_a_workbook_nothing(tmp_path, place):
    book = openpyxl.Workbook()
    for row in (["y", "x"], [0, 1.5], [1, 2]):
        book.active.append(row)
    (book.active if place == "this sheet" else book.create_sheet())["ZZ1000000"] = "stray"
    book.save(tmp_path / "t")
    table = read_table(tmp_path / "t", ["y"])
    assert table.size <= 9 and table[["y", "x"]][:2].to_numpy().tolist() == [
        ["0", "1.5"],
        ["1", "2"],
    ]


def test_the_limit_counts_a_workbook_decompressed(tmp_path, monkeypatch):
    pd.DataFrame({"x": [1] * 3000}).to_excel(path := tmp_path / "t.xlsx", index=False)
    monkeypatch.setattr(tables, "MAX_BYTES", 2 * path.stat().st_size)
    with pytest.raises(ValueError, match="over the limit"):
        read_table(path)


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_vectors_are_features_and_other_lists_are_named(tmp_path, form):
    frame = pd.DataFrame({"y": [0, 1], "e": [[0.5, 1.5], [2.5, 3.5]], "tags": [["a"], ["b", "c"]]})
    path = tmp_path / f"t.{form}"
    if form == "parquet":
        frame.to_parquet(path)
    else:
        frame.to_json(path, orient="records", lines=True)
    with pytest.warns(UserWarning, match="'tags'"):
        table = read_table(path)
    assert (table.pop("tags") == "").all()
    assert table.to_dict("list") == {
        "y": ["0", "1"],
        "e[0]": ["0.5", "2.5"],
        "e[1]": ["1.5", "3.5"],
    }
    with pytest.raises(ValueError, match="'tags'"):
        read_table(path, ["tags"])


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_a_bad_json_line_is_named_by_its_place_in_the_file(tmp_path, newline):
    path = tmp_path / "t.jsonl"
    path.write_bytes(newline.join([b'{"y": 0}', b"", b'{"y": 1}', b'{"y": ']))
    with pytest.raises(ValueError, match="line 4 of"):
        read_table(path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("line", [b"1,2\n", b"1,2\r", b'"a\nb",2\r\n', b'{"a": "\\""}\n'])
def test_too_many_rows_are_refused_before_any_is_decoded(tmp_path, monkeypatch, pack, line):
    monkeypatch.setattr(tables, "MAX_ROWS", 100)
    header = b"" if line.startswith(b"{") else b"y,x\n"
    (tmp_path / "t").write_bytes(pack(header + line * 100))
    assert len(read_table(tmp_path / "t")) == 100
    monkeypatch.delattr(tables, "decode_text")
    (tmp_path / "t").write_bytes(pack(header + line * 102))
    with pytest.raises(ValueError, match="over the limit of 100 rows"):
        read_table(tmp_path / "t")


GREY = np.arange(0, 256, 2, dtype=np.uint8).reshape(8, 16)


@pytest.mark.parametrize(
    "name, picture",
    [
        ("grey.png", Image.fromarray(GREY)),
        ("16-bit.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("12-bit.tif", Image.fromarray(GREY.astype(np.uint16) * 16)),
        ("float.tif", Image.fromarray(GREY / np.float32(255))),
        ("palette.gif", Image.fromarray(GREY).convert("P")),
        ("rgba.png", Image.fromarray(GREY).convert("RGBA")),
        ("ink.png", Image.fromarray(np.dstack([0 * GREY, 255 - GREY]))),
        ("cmyk.tif", Image.fromarray(GREY).convert("CMYK")),
        ("cmyk.jpg", Image.fromarray(GREY).convert("CMYK")),
    ],
)
def test_images_look_the_same(tmp_path, name, picture):
    options = {"quality": 100} if name.endswith("jpg") else {}
    picture.save(tmp_path / name, **options)
    found = np.asarray(images.read_image(tmp_path / name), int)
    assert np.abs(found - GREY[..., None]).max() <= 2


def test_cut_and_oversized_images_are_named(tmp_path, monkeypatch):
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:500])
    with pytest.raises(ValueError, match="cut.png: .*truncated"):
        images.read_image(tmp_path / "cut.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 4000)
    with pytest.raises(ValueError, match="64×64 is over 4,000 pixels"):
        images.read_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    "saved", ["Café\r\nfever \r\n".encode("cp1252"), "Cafe\u0301\u00a0\rfever".encode("utf-16")]
)
def test_a_folder_of_texts_however_they_were_saved(tmp_path, saved):
    (tmp_path / "north/ill").mkdir(parents=True)
    for name in ("1.txt", "2.TXT", "scan.nii", "Thumbs.db"):
        (tmp_path / "north/ill" / name).write_bytes(saved)
    with pytest.warns(UserWarning, match="1 of the 3 files .* not texts.*scan.nii"):
        assert folder_table(tmp_path, True)["text"].tolist() == ["Café\nfever"] * 2


@pytest.mark.parametrize(
    "files, message",
    [
        ({"train/ill/1.txt": "a", "test/ill/1.txt": "b"}, "name splits"),
        ({"north/ill/1.txt": " "}, "1.txt is empty"),
        ({"north/ill/1.nii": ""}, "holds no images"),
    ],
)
def test_folders_that_are_refused(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        folder_table(tmp_path, True)


@pytest.mark.exhaustive
def test_a_parquet_text_column_over_2_gib(tmp_path):
    notes = pa.chunked_array([pa.array([f"{k} " + "a" * 2**20] * 110) for k in range(20)])
    pyarrow.parquet.write_table(pa.table({"note": notes}), tmp_path / "t.parquet", 110)
    lengths = read_table(tmp_path / "t.parquet")["note"].str.len()
    assert len(lengths) == 2200 and lengths.sum() > 2**31


def test_the_limit_counts_a_parquet_file_decompressed(tmp_path, monkeypatch):
    pd.DataFrame({"note": [f"{k} " + "a" * 10_000 for k in range(100)]}).to_parquet(tmp_path / "t")
    monkeypatch.setattr("wmmd._inputs.tables.MAX_BYTES", 5 * (tmp_path / "t").stat().st_size)
    with pytest.raises(ValueError, match="over the limit"):
        read_table(tmp_path / "t")
