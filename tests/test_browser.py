"""Pages work in a real browser. These tests need chromium and chromedriver on PATH."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from wmmd._inputs.tables import read_table


@pytest.fixture
def browser(tmp_path):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not (program and (driver := shutil.which("chromedriver"))):
        pytest.skip("chromium and chromedriver are not on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = ["--headless", "--window-size=1200,900", "--disable-background-networking"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"]
    for flag in flags + ["--no-sandbox"] * (os.name == "posix" and os.geteuid() == 0):
        options.add_argument(flag)
    options.add_experimental_option(
        "prefs", {"download.default_directory": str(tmp_path / "saved")}
    )
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def answer_and_save(browser, folder, answer):
    """Type `answer(row)` in each box, and put the saved file in place of the sheet."""
    from selenium.webdriver.support.wait import WebDriverWait

    browser.get((folder / "rows.html").as_uri())
    browser.find_element("css selector", "input").click()
    typed = {}
    for _ in browser.find_elements("css selector", "input"):
        box = browser.switch_to.active_element
        row = box.get_attribute("data-row")
        typed[row] = answer(int(row))
        box.send_keys(typed[row] + "\n")  # which goes on to the next box
    browser.find_element("id", "save").click()
    saved = folder.parent / "saved/answers.csv"
    WebDriverWait(browser, 20).until(lambda _: saved.exists())
    saved.replace(folder / "answers.csv")
    return typed


def test_two_rounds_are_answered_in_the_gallery(browser, cli, patients, tmp_path):
    table = patients.drop(columns="site").assign(
        ward=patients.ward.replace("east", '</script>"=é,')
    )
    table.to_csv(tmp_path / "t.csv", index=False)
    label = "label", tmp_path / "t.csv", "--label", "diagnosis", "--n", 8, "--out", tmp_path / "l"
    words, typed = ["+ve", 'größer, "so"', ""], {}
    for _ in range(2):
        cli(*label)
        before = read_table(tmp_path / "l/answers.csv")
        typed |= answer_and_save(browser, tmp_path / "l", lambda row: words[row % 3])
        after = read_table(tmp_path / "l/answers.csv")
        assert dict(zip(after.wmmd_row, after.your_answer, strict=True)) == typed
        pd.testing.assert_frame_equal(*(own.drop(columns="your_answer") for own in (before, after)))
    assert len(typed) == 16 and '"+ve"' not in (tmp_path / "l/answers.csv").read_text("utf-8")
    text = browser.find_element("tag name", "body").text
    assert "Answer as before" in text and " of 8 answered" in text


def test_pictures_are_answered_in_the_gallery(browser, cli, tmp_path):
    rng = np.random.default_rng(0)
    for k in range(60):
        (folder := tmp_path / "pictures" / ("ill", "well")[k % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(folder / f"{k}.png")
    small = "--encoder", "resnet18.a1_in1k", "--size", 32, "--n", 6
    label = "label", tmp_path / "pictures", *small, "--out", tmp_path / "l"
    cli(*label)
    answer_and_save(browser, tmp_path / "l", lambda row: "ruler")
    assert "the lighting" in browser.find_element("tag name", "body").text
    assert "ruler (6)" in cli(*label)


A4_TEXT_WIDTH = 718  # pixels, inside Chromium's margins
LAYOUT = """
document.querySelectorAll("details").forEach(part => { part.open = true; });
const width = document.documentElement.clientWidth;
const wide = [...document.querySelectorAll("table, img")]
  .filter(part => part.getBoundingClientRect().right > width + 1);
const blank = [...document.querySelectorAll("table")].flatMap(table => {
  const [head, ...rows] = table.rows;
  const isBlank = k => rows.every(row => ["", "–"].includes(row.cells[k].textContent.trim()));
  return [...head.cells].filter((_, k) => isBlank(k)).map(cell => cell.textContent);
});
const broken = [...document.images].filter(image => !image.naturalWidth);
return [wide.map(part => part.outerHTML.slice(0, 200)), blank, broken.length];
"""


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", ["classes", "quantity", "several labels"])
@pytest.mark.grid(2)
def test_a_report_fits_a_screen_and_a_sheet_of_paper(browser, cli, patients, tmp_path, brief, case):
    sites = [f"Saint_Bartholomews_University_Hospital_{k}" for k in range(12)]
    table = patients.assign(site=np.resize(sites, 1000))
    table.to_csv(tmp_path / "t.csv", index=False)
    flags = {
        "classes": "--label diagnosis --sensitivity 0.9 --positive ill",
        "quantity": "--label marker",
        "several labels": "--label diagnosis --label ward",
    }
    cli("fit", tmp_path / "t.csv", *flags[case].split(), "--aux", "site", "--out", tmp_path / "m")

    def set_width(width):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

    set_width(1200)
    browser.get((tmp_path / "m/report.html").as_uri())
    first = browser.find_element("id", "first-screen")
    assert first.rect["y"] + first.rect["height"] <= 800
    assert len(first.find_elements("tag name", "img")) == 1 and first.text.count("What next?") == 1
    figures = [row.text for row in first.find_elements("css selector", "tr")[1:]]
    assert len(figures) in (3, 4) and any("within each site" in row for row in figures)
    assert browser.execute_script(LAYOUT) == [[], [], 0]

    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    set_width(A4_TEXT_WIDTH)
    assert browser.execute_script(LAYOUT) == [[], [], 0]
