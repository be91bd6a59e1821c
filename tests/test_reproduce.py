"""The fine-tuning profiles, for a few steps on the embedded digits, and sweeps stored earlier."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import wmmd
from wmmd._inputs.labels import Labels
from wmmd._inputs.values import TRAIN
from wmmd.datasets import patients
from wmmd.method.models import Outputs
from wmmd.method.objective import Criterion
from wmmd.method.weights import cell_weights
from wmmd.paper import experiment
from wmmd.paper.experiment import Sweep, reproduce
from wmmd.paper.protocol import (
    AS_CODED,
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
    profile = shrunk("finetune")
    profile = replace(profile, families=(*profile.families, "Default"))
    sweep = reproduce(profile, experiment.gather(), tmp_path)
    table = sweep.candidates.set_index("family")
    assert table["failure"].isna().all() and "fine-tuned" in sweep.caption
    chosen = choose(sweep.candidates)
    as_coded = {name + AS_CODED for name in PAPER_METHODS if name.startswith("w")}
    assert set(curves(chosen, chosen["method"])) == {*PAPER_METHODS, *OUR_METHODS, *as_coded}
    assert np.isfinite(table.filter(regex="^auroc")).all(axis=None)
    assert not [path for path in (tmp_path / "jobs/unfinished").iterdir() if path.is_dir()]
    # All start from one network and see the same batches, so only their own switch parts them.
    trained = table.drop(["Default", f"wL2{AS_CODED}"])
    assert trained["initial_variance"].nunique() == 1 and trained["weighted_loss"].is_unique


@pytest.mark.parametrize(
    "family, weighted, l2, alpha",
    [("wMMD", True, 0.64, 10), ("MMD", False, 0.64, 640), (f"wMMD{AS_CODED}", False, 0.01, 10)],
)
def test_only_a_weighted_run_sums_its_loss(family, weighted, l2, alpha):
    profile = PROFILES["finetune"]
    candidate = next(c for c in profile.candidates() if c.family == family)
    given = replace(candidate, objective=replace(candidate.objective, l2=0.64, alpha=640))
    found = profile.averaged(given)
    assert (found.weighted, found.l2, found.alpha) == (weighted, l2, alpha)
    assert PROFILES["cpu"].averaged(given).alpha == (10 if AS_CODED in family else 640)


def test_as_coded_is_the_broadcast_loss_and_the_weighted_mmd():
    x, y, aux = patients(64, 0.8)
    rows, (profile, alpha, sigma) = Labels(y, aux), (PROFILES["finetune"], 1e3, 10.0)
    weights = cell_weights(rows).float()
    losses = torch.nn.functional.cross_entropy(x, y, reduction="none")
    theirs = (weights[:, None] * losses).sum() / weights.sum() + alpha * wmmd.mmd2(
        x, aux, weights, sigma=sigma
    )

    candidate = next(c for c in profile.candidates() if c.family == f"wMMD{AS_CODED}")
    assert (candidate.objective.alpha, candidate.objective.sigma) == (alpha, sigma)
    outputs = Outputs(x[None], x[None], x[None, :, :0])
    (ours,) = Criterion([profile.averaged(candidate)], 4)(outputs, rows, torch.ones(64), weights)
    torch.testing.assert_close(64 * ours, theirs)


def test_rescaling_changes_no_output_of_resnet_50():
    stage = experiment.Stage(replace(PROFILES["gpu"], size=32), experiment.gather(), "noisy", 0)
    pictures = stage.rows(TRAIN, 0.9).x[:4]
    model = experiment.untrained_model(stage, 1, torch.Generator()).eval()
    published = model.squared_weights()
    with experiment.training_scale(stage, model), torch.no_grad():
        start = model(pictures).representation[0]
        assert model.squared_weights() < published / 2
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


def test_a_sweep_of_format_3_still_chooses_its_default():
    chosen = choose(Sweep.load(FORMAT_1.with_name("sweep_format_3")).candidates)
    assert chosen.set_index("method").loc["Default", "auroc_0.1"] == 0.64146
