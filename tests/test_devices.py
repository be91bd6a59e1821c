from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import wmmd
from wmmd._search.learners import _drop_inputs
from wmmd.data.composites import flip_and_turn
from wmmd.device import best_device, using_device
from wmmd.jobs import Result, run_jobs, stored_result
from wmmd.method import loss, trainer
from wmmd.method.loss import LogitAdjusted, Objective
from wmmd.method.models import Heads, Network
from wmmd.method.weights import Rows, seeded
from wmmd.paper.experiment import _any_view

Y, AUX = torch.arange(200) % 2, torch.arange(200) // 3 % 2


class NoWaiting(TorchDispatchMode):
    """Fails on what would make the host wait if the meta device were a GPU. Reading fails anyway."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [t for t in tree_leaves([args, result]) if isinstance(t, torch.Tensor) and t.ndim]
        crosses = len({t.device for t in tensors}) > 1
        assert not crosses or (kwargs or {}).get("non_blocking"), function
        return result


@pytest.mark.parametrize("kind", ["heads", "views", "pictures"])
@pytest.mark.parametrize("rows_there", [False, True])
def test_no_step_waits_for_the_device(monkeypatch, kind, rows_there):
    device = "cuda" if torch.cuda.is_available() else "meta"
    objectives = [
        LogitAdjusted(alpha=1, on="logits", conditional=True, relative=True),
        Objective(dro=0.1),
        Objective(alpha=1, l2=0.1),
    ]
    shape, augment = {
        "heads": ((256,), partial(_drop_inputs, 0.5)),
        "views": ((3, 256), _any_view),
        "pictures": ((1, 16, 16), flip_and_turn),
    }[kind]
    x, model = torch.randn(200, *shape), Heads(3, 256, 8, 2, 2, seeded(0))
    if kind == "pictures":
        objectives, model = objectives[:1], Network(nn.Flatten(), x[:2], 2, 2)
    if device == "meta":  # which has neither fused Adam nor autocast
        monkeypatch.setattr(torch.optim, "Adam", lambda p, rate, fused: torch.optim.SGD(p, rate))
        monkeypatch.setattr(torch, "autocast", lambda *args, **options: nullcontext())
    batches, taken = trainer.batches, []

    def watched(*arguments):
        for step, batch in enumerate(batches(*arguments)):
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("error" if step else "default")  # the first warms up
            with NoWaiting() if device == "meta" else nullcontext():
                yield batch
            taken.append(step)

    monkeypatch.setattr(trainer, "batches", watched)
    rows, schedule = Rows(x.to(device) if rows_there else x, Y, AUX), trainer.Schedule(1, 64)
    options = {"offsets": torch.zeros(200, 2), "augment": augment}
    try:
        trainer.train(model.to(device), rows, objectives, schedule, seeded(0), **options)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert taken == [0, 1, 2, 3]


def test_the_estimator_keeps_off_a_gpu_when_told_to(monkeypatch, brief):
    with_gpu = SimpleNamespace(**vars(torch) | {"cuda": SimpleNamespace(is_available=lambda: True)})
    monkeypatch.setattr("wmmd.device.torch", with_gpu)
    seen, encoder = set(), nn.Linear(3, 4)
    encoder.register_forward_hook(lambda *_: seen.add(best_device()))
    x = torch.randn(200, 3, generator=seeded(0)) + 4 * Y[:, None]
    model = wmmd.InvariantClassifier("plain", encoder=encoder, device=torch.device("cpu"))
    assert model.fit(x, Y, AUX).score(x, Y) > 0.9
    assert seen == {"cpu"} and best_device() == "cuda"


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta", 1.5])
def test_a_device_that_is_not_there_is_refused(cli, tmp_path, device):
    with pytest.raises(ValueError, match=f"device {device!r} can't be used here"):
        wmmd.InvariantClassifier(device=device).fit(Y[:, None], Y, AUX)
    assert "can't be used here" in cli("demo", "--device", device, "--out", tmp_path, status=1)


@dataclass
class Where:
    key: str

    def run(self, checkpoint):
        return Result([{"device": best_device()}])


@pytest.mark.exhaustive
def test_local_workers_are_told_the_device(tmp_path):
    with using_device("cpu:0"):
        run_jobs([Where("a"), Where("b")], tmp_path, workers=2)
    assert [stored_result(tmp_path, key).records for key in "ab"] == [[{"device": "cpu:0"}]] * 2


def test_a_fine_tune_does_not_go_on_without_its_penalty(monkeypatch):
    def broken(*args, **options):
        raise RuntimeError("no kernel image")

    monkeypatch.setattr(loss, "mmd2", broken)
    model = wmmd.InvariantClassifier(encoder=nn.Linear(3, 4), finetune=True, epochs=2)
    with pytest.raises(ValueError, match=r"every candidate with a penalty failed.*no kernel image"):
        model.fit(torch.randn(200, 3, generator=seeded(0)), Y, AUX)
