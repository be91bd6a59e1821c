"""Outputs when the process dies, the disk fills or nobody is reading."""

import errno
import os
import resource
import subprocess
import sys
from itertools import count
from pathlib import Path

import pandas as pd
import pytest

from wmmd._plumbing.storage import atomic_folder

NAMES = "metrics.json", "model.json", "report.html"
RELEASED = Path(__file__).with_name("encoder_models_format_1")


class Killed(BaseException):
    pass


def publish(folder, run):
    with atomic_folder(folder) as staging:
        for name in NAMES:
            (staging / name).write_text(run)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_kill_at_any_step_leaves_the_files_of_one_run(tmp_path, monkeypatch, has_links):
    def no_links(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    def mortal(function):
        def call(*arguments, **options):
            if next(steps) >= last:  # the dead do not tidy up
                raise Killed
            return function(*arguments, **options)

        return call

    if not has_links:
        monkeypatch.setattr(os, "link", no_links)
    seen = set()
    for last in range(40):
        folder, steps = tmp_path / str(last), count()
        publish(folder, "old")
        with monkeypatch.context() as patch:
            for name in ("link", "symlink", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            try:
                publish(folder, "new")
            except Killed:
                seen.add("killed")
        runs = [(folder / name).read_text() for name in NAMES if (folder / name).exists()]
        assert len(set(runs)) <= 1 and (len(runs) == 3 or not has_links)
        seen.update(runs)
        publish(folder, "next")
        assert {p.name: p.read_text() for p in folder.iterdir()} == dict.fromkeys(NAMES, "next")
    assert seen == {"killed", "old", "new"} and next(steps) < last


def test_a_full_disk_is_reported_with_the_file(cli, patients, tmp_path, brief):
    table, out = tmp_path / "t.csv", tmp_path / "m"
    patients.to_csv(table, index=False)
    fit = "fit", table, "--label", "diagnosis", "--aux", "site", "--method", "plain", "--out", out
    cli(*fit)
    before = {path: path.read_bytes() for path in out.iterdir()}
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, usual[1]))
    try:
        fitted = cli(*fit, "--overwrite", "--seed", 1, status=1)
        predicted = cli("predict", out, table, "--out", tmp_path / "p.csv", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert f"{out / 'report.html'}: File too large" in fitted
    assert f"{tmp_path / 'p.csv'}: File too large" in predicted
    assert {path: path.read_bytes() for path in out.iterdir()} == before


@pytest.mark.exhaustive
def test_a_closed_pipe_and_a_redirected_log(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = "predict", RELEASED / "image", RELEASED / "image.csv", "--out", tmp_path / "p.csv"
    command = [sys.executable, "-m", "wmmd.cli", *arguments]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert done.returncode == 141 and len(pd.read_csv(tmp_path / "p.csv"))
    assert b"to run through" in done.stderr
    assert not any(mark in done.stderr for mark in (b"\r", b"%|", b"Error"))
