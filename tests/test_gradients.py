"""The steps that are worked by hand give what autograd gives."""

import copy

import pytest
import torch

import wmmd
from wmmd._inputs.labels import Labels
from wmmd.method import trainer
from wmmd.method.models import Heads
from wmmd.method.objective import LogitAdjusted, Objective
from wmmd.method.weights import seeded

OBJECTIVES = [
    Objective(weighted=False),
    Objective(l2=0.01),
    Objective(alpha=2, sigma=3),
    Objective(alpha=1, sigma=0.5),
    Objective(alpha=1, relative=True),
    Objective(alpha=1, conditional=True, on="logits"),
    LogitAdjusted(weighted=False, l2=0.01, alpha=3, conditional=True, relative=True),
    LogitAdjusted(weighted=False, alpha=1, conditional=True, relative=True, on="logits"),
]


@pytest.mark.parametrize("hidden", [0, 5])
@pytest.mark.parametrize("classes, groups, scores_aux", [(2, 2, False), (3, 40, True)])
@pytest.mark.parametrize("stratified", [False, True])
def test_heads_train_as_under_autograd(
    monkeypatch, hidden, classes, groups, scores_aux, stratified
):
    generator = seeded(0)
    y, aux = (torch.randint(count, (300,), generator=generator) for count in (classes, groups + 1))
    x = torch.randn(300, 4, generator=generator) + torch.stack([y, aux / groups] * 2, 1)
    rows, offsets = (
        Labels(y, aux - 1, classes, groups),
        torch.randn(300, classes, generator=generator),
    )
    by_hand = Heads(len(OBJECTIVES), 4, hidden, classes, groups * scores_aux, generator)
    for parameter in by_hand.parameters():
        parameter.data.normal_(std=0.3, generator=generator)
    judge = copy.deepcopy(by_hand)
    schedule = trainer.Schedule(2, 64, 0.01, stratified=stratified, warm_start=0.2, anneal=True)

    trainer.train(by_hand, x, rows, OBJECTIVES, schedule, seeded(1), offsets=offsets)
    monkeypatch.setattr(trainer._StepperByHand, "suits", lambda *_: False)
    trainer.train(judge, x, rows, OBJECTIVES, schedule, seeded(1), offsets=offsets)
    assert by_hand.bias.grad is None and judge.bias.grad is not None
    torch.testing.assert_close(by_hand.state_dict(), judge.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dro", [0, 0.1])
def test_a_diverged_candidate_leaves_the_others_as_they_would_be(dro):
    x, y, aux = wmmd.datasets.patients(300)
    rows = Labels(y, aux)
    objectives = [Objective(alpha=1, conditional=True, relative=True, dro=dro)] * 2
    sound, broken = (Heads(2, 2, 4, 2, 2, seeded(0)) for _ in range(2))
    broken.hidden.data[0] = torch.nan
    for heads in (sound, broken):
        trainer.train(heads, x, rows, objectives, trainer.Schedule(2), seeded(0))
    assert broken.label[0].isnan().all() and sound.label.isfinite().all()
    torch.testing.assert_close(broken.label[1], sound.label[1])


@pytest.mark.parametrize("on_features", [False, True])
@pytest.mark.parametrize("classes, groups", [(2, 2), (5, 40)])
@pytest.mark.parametrize("scale, named", [(1e-3, False), (1, True), (10, False)])
def test_the_criterion_is_the_same_both_ways(
    monkeypatch, on_features, classes, groups, scale, named
):
    generator = seeded(0)
    y, aux = (torch.randint(count, (9000,), generator=generator) for count in (classes, groups))
    aux = [f"site {k}" for k in aux] if named else aux
    criterion = wmmd.InvariantLoss(y, aux, alpha=2, sigma=0.7, label_smoothing=0.1)
    logits, features = (scale * torch.randn(64, d, generator=generator) for d in (classes, 7))
    inputs = [t.requires_grad_() for t in (logits, features)][: 1 + on_features]

    def found():
        loss = criterion(logits, y[:64], aux[:64], *inputs[1:])
        return loss, *torch.autograd.grad(3 * loss, inputs)

    assert criterion._short_way(logits, y[:64], aux[:64], features if on_features else None)
    short = found()
    monkeypatch.setattr(wmmd.InvariantLoss, "_short_way", lambda *_: None)
    for ours, general in zip(short, found(), strict=True):
        assert (ours - general).norm() < 1e-5 * general.norm()
