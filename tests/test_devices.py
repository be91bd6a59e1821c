from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from toy_sweep import Where

import wmmd
from wmmd._estimators.finetune import FineTune, Tuning, Views
from wmmd._inputs.backbones import load_backbone
from wmmd._inputs.encoders import encoder_featuriser
from wmmd._inputs.labels import Labels
from wmmd._inputs.sentences import DEFAULT_ENCODER, TextEncoder, _always_mask, load_published
from wmmd._plumbing.device import best_device, using_device
from wmmd._plumbing.storage import run_jobs, stored_result
from wmmd._search.learners import HeadLearner, _drop_inputs
from wmmd._search.methods import METHODS, whole_training_set
from wmmd.data.augmentation import crop_and_flip, flip_and_turn
from wmmd.kernel.mmd import _sorted_median
from wmmd.method import selection, trainer
from wmmd.method.models import Heads, Network, Outputs
from wmmd.method.objective import LogitAdjusted, Objective
from wmmd.method.weights import seeded
from wmmd.paper.experiment import _any_view

Y, AUX = torch.arange(200) % 2, torch.arange(200) // 3 % 2


DEVICE = "cuda" if torch.cuda.is_available() else "meta"


class NoWaiting(TorchDispatchMode):
    """Fails on what would make the host wait if the meta device were a GPU. Reading fails anyway."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [t for t in tree_leaves([args, result]) if isinstance(t, torch.Tensor) and t.ndim]
        crosses = len({t.device for t in tensors}) > 1
        assert not crosses or (kwargs or {}).get("non_blocking"), function
        assert "median" not in str(function), "CUDA's medians read a count back"
        return result


@contextmanager
def no_waiting():
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with NoWaiting() if DEVICE == "meta" else nullcontext():
            yield
    finally:
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def watched_steps(monkeypatch):
    """The steps that the trainer takes. None but the first, which warms up, may wait."""
    if DEVICE == "meta":  # which has neither fused Adam nor autocast
        monkeypatch.setattr(torch.optim, "Adam", lambda p, fused: torch.optim.SGD(p))
        monkeypatch.setattr(torch, "autocast", lambda *args, **options: nullcontext())
    batches, taken = trainer.batches, []

    def watched(*arguments):
        for step, batch in enumerate(batches(*arguments)):
            with no_waiting() if step else nullcontext():
                yield batch
            taken.append(step)

    monkeypatch.setattr(trainer, "batches", watched)
    return taken


OBJECTIVES = [
    LogitAdjusted(alpha=1, on="logits", conditional=True, relative=True),
    Objective(dro=0.1),
    Objective(alpha=1, l2=0.1),
]


@pytest.mark.parametrize("kind", ["heads", "views", "pictures", "crops"])
@pytest.mark.parametrize("rows_there", [False, True])
def test_no_step_waits_for_the_device(watched_steps, kind, rows_there):
    shape, augment = {
        "heads": ((256,), partial(_drop_inputs, 0.5)),
        "views": ((3, 256), _any_view),
        "pictures": ((3, 32, 32), flip_and_turn),
        "crops": ((3, 32, 32), crop_and_flip),
    }[kind]
    x, model, objectives = torch.randn(200, *shape), Heads(3, 256, 8, 2, 2, seeded(0)), OBJECTIVES
    if len(shape) == 3:
        x, objectives = x.abs().byte(), objectives[:1]
        model = Network(load_backbone("resnet18.a1_in1k", 32).encoder, x[:2], 2, 2)
    x, schedule = x.to(DEVICE) if rows_there else x, trainer.Schedule(1, 64)
    options = {"offsets": torch.zeros(200, 2), "augment": augment}
    trainer.train(model.to(DEVICE), x, Labels(Y, AUX), objectives, schedule, seeded(0), **options)
    assert watched_steps == [0, 1, 2, 3]


@pytest.mark.parametrize("name", [DEFAULT_ENCODER, "facebook/dinov2-small"])
def test_no_step_of_a_transformer_waits(watched_steps, monkeypatch, tmp_path, name):
    if name == DEFAULT_ENCODER:
        encoder = TextEncoder(load_published(name))
        x = encoder.tokens(["a word " * (1 + k % 7) for k in range(200)])
    else:
        encoder, x = load_backbone(name, 28).encoder, torch.ones(200, 3, 28, 28, dtype=torch.uint8)
    network = Network(encoder.cpu(), x[:2], 2, 2).to(DEVICE)
    monkeypatch.setattr(FineTune, "network", lambda job: network)
    if DEVICE == "meta":  # transformers takes a tensor there for one that is being traced
        monkeypatch.setattr("transformers.masking_utils.is_tracing", lambda *_: False)
    schedule = trainer.Schedule(1, 16, steps_per_epoch=2)
    training = whole_training_set(METHODS["auto"], x, Labels(Y, AUX), seeded(0))
    tuning = Tuning(schedule, views=Views(crop=name != DEFAULT_ENCODER))
    job = FineTune(encoder, training, OBJECTIVES[0], tuning)
    job.run(None)
    assert watched_steps == [0, 1]


def test_the_mask_that_is_always_built_changes_no_vector():
    encoder = TextEncoder(load_published(DEFAULT_ENCODER)).eval().cpu()
    tokens = encoder.tokens(["short", "a rather longer text than that"])
    expected = encoder(tokens)
    _always_mask(encoder.model)
    torch.testing.assert_close(encoder(tokens), expected)


@pytest.mark.parametrize("labels", ["there", "on the host", "names"])
def test_the_losses_do_not_wait_though_never_moved(monkeypatch, labels):
    if DEVICE == "meta":
        monkeypatch.setattr(torch, "autocast", lambda *args, **options: nullcontext())
    y, aux = (t.to(DEVICE) if labels == "there" else t for t in (Y, AUX))
    aux = [f"site {k}" for k in AUX] if labels == "names" else aux
    criterion = wmmd.InvariantLoss(Y, aux if labels == "names" else AUX)
    x = torch.randn(200, 2).to(DEVICE).requires_grad_()
    for watch in (nullcontext, no_waiting):
        with watch():
            (criterion(x, y, aux) + wmmd.MMDLoss(sigma="median")(x, aux)).backward()
    assert x.grad.device.type == DEVICE


@pytest.mark.parametrize("missing", [0, 1, 2, 6])
def test_the_median_by_sorting_is_torchs(missing):
    values = torch.rand(6, generator=seeded(0)).masked_fill(torch.arange(6) < missing, torch.nan)
    torch.testing.assert_close(_sorted_median(values), values.nanmedian(), equal_nan=True)


@pytest.mark.parametrize("kind", ["image", "text", "tensor"])
def test_a_loaded_encoder_follows_the_device(monkeypatch, kind):
    source, x = {
        "image": lambda: (nn.Conv2d(3, 2, 8), [Image.new("RGB", (8, 8))]),
        "text": lambda: (load_published(DEFAULT_ENCODER), ["a text"]),
        "tensor": lambda: (nn.Linear(3, 2), torch.ones(2, 3)),
    }[kind]()
    featuriser, moved, to = encoder_featuriser(source, x, 8), [], nn.Module.to
    featuriser.transform(x)
    monkeypatch.setattr(
        nn.Module, "to", lambda m, device: moved.append(str(device)) or to(m, device)
    )
    with using_device("cpu:0"):
        featuriser.transform(x)
    assert set(moved) == {"cpu:0"}


def test_the_estimator_keeps_off_a_gpu_when_told_to(monkeypatch, brief):
    with_gpu = SimpleNamespace(**vars(torch) | {"cuda": SimpleNamespace(is_available=lambda: True)})
    monkeypatch.setattr("wmmd._plumbing.device.torch", with_gpu)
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


@pytest.mark.exhaustive
def test_local_workers_are_told_the_device(tmp_path):
    with using_device("cpu:0"):
        run_jobs([Where("a"), Where("b")], tmp_path, workers=2)
    assert [stored_result(tmp_path, key).records for key in "ab"] == [[{"device": "cpu:0"}]] * 2


@pytest.mark.parametrize("width, device", [(30, "cpu"), (512, "cuda")])
def test_only_wide_heads_go_to_a_gpu(monkeypatch, width, device):
    monkeypatch.setattr("wmmd._search.learners.best_device", lambda: "cuda")
    learners, _ = HeadLearner.propose(torch.randn(50, width), METHODS["auto"], "table", width)
    assert {learner.device for learner in learners} == {device}


def test_validation_uses_the_kernel_of_the_device(monkeypatch):
    seen = set()
    monkeypatch.setattr(selection, "best_device", lambda: "meta")
    monkeypatch.setattr(
        selection, "mmd2", lambda z, *_, **__: seen.add(z.device.type) or torch.ones(1)
    )
    outputs = Outputs(*torch.zeros(3, 1, 200, 2))
    selection.validate(outputs, Labels(Y, AUX), [Objective()], True, seeded(0))
    assert seen == {"meta"}
