"""The fine-tuning profiles, for a few steps on the embedded digits, and sweeps stored earlier."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from wmmd._inputs.values import TRAIN
from wmmd.method.objective import Objective
from wmmd.method.trainer import Schedule
from wmmd.paper import experiment
from wmmd.paper.experiment import Sweep, reproduce
from wmmd.paper.protocol import (
    OUR_METHODS,
    PAPER_METHODS,
    PROFILES,
    SweepGrid,
    choose,
    claims_table,
    curves,
)

FORMAT_1 = Path(__file__).with_name("sweep_format_1")


def shrunk(name):
    """The profile on a small ResNet, with one candidate in each family."""
    return replace(
        PROFILES[name],
        backbone="resnet18.a1_in1k",
        size=16,
        schedule=replace(PROFILES[name].schedule, epochs=1, steps_per_epoch=3),
        simulations=1,
        grids=(SweepGrid("paper", (1e7,), (10.0,), (0.0,)),),
        backgrounds=("noisy",),
        agreements=(0.9,),
    )


@pytest.mark.exhaustive
def test_every_family_fine_tunes(tmp_path):
    sweep = reproduce(shrunk("gpu"), experiment.gather(), tmp_path)
    table = sweep.candidates.set_index("family")
    assert table["failure"].isna().all() and "fine-tuned" in sweep.caption
    chosen = choose(sweep.candidates)
    assert set(curves(chosen, chosen["method"])) == {*PAPER_METHODS, *OUR_METHODS}
    assert np.isfinite(table.filter(regex="^auroc|variance|weighted_loss")).all(axis=None)
    assert np.isfinite(table.loc["Default"].filter(regex="corrected_(auroc|loss)")).all(axis=None)
    # All start from one network and see the same batches, so only their own switch parts them.
    assert table["initial_variance"].nunique() == 1 and table["weighted_loss"].nunique() == len(
        table
    )


@pytest.mark.parametrize("summed", [False, True])
def test_summing_the_loss_divides_alpha_by_the_batch(monkeypatch, summed):
    profile = replace(PROFILES["smoke"], schedule=Schedule(1, 64), summed=summed)
    candidate, seen = replace(profile.candidates()[0], objective=Objective(True, 0.1, 640, 3)), []
    monkeypatch.setattr(
        experiment, "train", lambda model, x, labels, objectives, *a, **k: seen.extend(objectives)
    )
    job = experiment.Experiment(profile, experiment.gather(), "", "noisy", 0, (candidate,))
    job.run(Path())
    assert (
        seen == [Objective(True, 0.1, 10 if summed else 640, 3)] and job.labels()[0]["alpha"] == 640
    )


def test_rescaling_changes_no_output_of_resnet_50():
    stage = experiment.Stage(replace(PROFILES["gpu"], size=32), experiment.gather(), "noisy", 0)
    pictures = stage.rows(TRAIN, 0.9).x[:4]
    with torch.no_grad():
        start = (
            experiment.untrained_model(stage, 1, torch.Generator())
            .eval()(pictures)
            .representation[0]
        )
    torch.testing.assert_close(start.cpu(), stage.backbone.embed(pictures), atol=1e-3, rtol=1e-3)


def test_a_sweep_of_format_1_opens_whole():
    sweep = Sweep.load(FORMAT_1)
    pd.testing.assert_frame_equal(sweep.candidates, pd.read_csv(FORMAT_1 / "candidates.csv"))
    chosen = choose(sweep.candidates)
    means = chosen.groupby("method")["auroc_0.1"].mean().round(3).to_dict()
    assert means == {
        "L2-reg-S": 0.603,
        "wL2-reg-S": 0.824,
        "wMMD-reg-S": 0.763,
        "wMMD-reg-T": 0.589,
    }
    assert chosen["collapsed"].isna().all() and "small grid" in claims_table(chosen)


def test_a_run_keeps_another_sweep_that_it_finds_in_its_folder(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    for _ in range(2):
        reproduce(PROFILES["smoke"], experiment.gather(), folder, max_jobs=0)
    (kept,) = folder.glob("earlier-*")
    assert Sweep.load(folder).profile == "smoke"
    assert all((kept / f.name).read_bytes() == f.read_bytes() for f in FORMAT_1.iterdir())
