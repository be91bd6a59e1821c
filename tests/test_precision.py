"""The precision and the batch size of a fine-tune."""

import pickle
from contextlib import nullcontext

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import wmmd
from wmmd._inputs.labels import Labels
from wmmd.datasets import patients
from wmmd.method import trainer
from wmmd.method.models import Network
from wmmd.method.objective import Objective
from wmmd.method.weights import seeded

X, Y, AUX = patients(600, agreement=0.5)


class Watched(nn.Linear):
    """A layer that notes the rows and the type of each training step, in every copy of it."""

    seen = set()

    def forward(self, x):
        found = super().forward(x.float())
        if self.training:
            Watched.seen.add((len(x), found.dtype))
        return found


def fitted(x=X, y=Y, aux=AUX, **options):
    Watched.seen.clear()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        encoder = nn.Sequential(Watched(2, 8), nn.BatchNorm1d(8, momentum=1.0))
    settings = {"finetune": True, "epochs": 6, "learning_rate": 0.02} | options
    return wmmd.InvariantClassifier("reweighted", encoder=encoder, **settings).fit(x, y, aux)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_the_encoder_trains_as_asked(tmp_path, precision):
    model = fitted(precision=precision, batch_size=32)
    sizes, types = zip(*Watched.seen, strict=True)
    assert set(types) == {getattr(torch, precision)} and 28 < max(sizes) <= 32
    assert roc_auc_score(Y, model.predict_proba(X)[:, 1]) > roc_auc_score(Y, X[:, 0]) - 0.01
    model.save(tmp_path)
    for again in (wmmd.load(tmp_path), pickle.loads(pickle.dumps(model))):
        assert (again.precision, again.batch_size) == (precision, 32)


@pytest.mark.parametrize("precision", ["auto", "bfloat16", "float16"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.grid(3)
def test_raw_readings_stay_in_float32(monkeypatch, precision, dtype):
    real = trainer.half_type  # below, "auto" is what a GPU makes of whole numbers
    monkeypatch.setattr(
        trainer, "half_type", lambda asked, *rest: real(asked.replace("auto", "bfloat16"), *rest)
    )
    readings = (100_000 + 20 * X).to(dtype)
    warned = pytest.warns(UserWarning, match=f"{precision} can't tell the values")
    with nullcontext() if precision == "auto" else warned:
        fitted(readings, precision=precision, epochs=1)
    assert {dtype for _, dtype in Watched.seen} == {torch.float32}


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_auto_is_half_where_that_is_fast(monkeypatch, has_bfloat16):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda emulated: has_bfloat16)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    half = torch.bfloat16 if has_bfloat16 else torch.float16
    assert trainer.half_type("auto", X.byte(), gpu) == half
    assert trainer.half_type("auto", X.byte(), cpu) == (torch.bfloat16 if has_bfloat16 else None)
    assert trainer.half_type("auto", X, gpu) is trainer.half_type("auto", X, cpu) is None


def test_the_head_of_a_half_precision_encoder_is_float32():
    outputs = Network(nn.Linear(2, 8), X[:2], 2, 2)(X, torch.bfloat16)
    assert {part.dtype for part in outputs} == {torch.float32}


def test_an_encoder_that_overflows_float16_says_so():
    rows, model = Labels(Y, AUX), Network(nn.Linear(2, 8), X[:2], 2)
    with pytest.raises(FloatingPointError, match="use precision 'float32'"):
        trainer.train(
            model, 1e6 * X, rows, [Objective()], trainer.Schedule(3), seeded(0), precision="float16"
        )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_forty_sites_do_not_grow_the_batch():
    x, y, _ = patients(2000)
    fitted(x, y, torch.arange(2000) % 40, batch_size=16, epochs=1)
    assert max(Watched.seen) == (16, torch.float32)


def test_batches_of_some_cells_stand_for_the_data():
    cell = torch.arange(20).repeat_interleave(torch.arange(1, 21))
    schedule = trainer.Schedule(batch_size=9, stratified=True)
    index, stands_for = map(
        torch.stack, zip(*trainer.batches(cell, schedule, 5000, seeded(0)), strict=True)
    )
    assert index.shape == (5000, 8)
    mean = cell[index].flatten().bincount(stands_for.flatten()) / 5000
    torch.testing.assert_close(mean, cell.bincount().float(), rtol=0.1, atol=0)


@pytest.mark.parametrize(
    "option, value",
    [("precision", "half"), ("precision", 16), ("batch_size", 3), ("batch_size", 8.0)],
)
def test_a_bad_setting_is_named(option, value):
    with pytest.raises(ValueError, match=f"{option} must be .* not {value!r}"):
        fitted(**{option: value})


def test_the_flags_need_finetune(cli, tmp_path):
    roles = "--label", "y", "--aux", "site", "--out", tmp_path / "m"
    assert "need --finetune" in cli("fit", "t.csv", *roles, "--batch-size", 8, status=1)
