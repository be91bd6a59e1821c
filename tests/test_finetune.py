"""`finetune=True`: its candidates, its augmentation, and the model that it leaves."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torchvision.transforms import v2
from torchvision.transforms.functional import to_pil_image

import wmmd
from wmmd._estimators import finetune
from wmmd._estimators.base import unchecked_scores
from wmmd._search import search
from wmmd.datasets import digits, patients
from wmmd.method import trainer

pytestmark = [pytest.mark.usefixtures("brief"), pytest.mark.filterwarnings("ignore::UserWarning")]
X, Y, AUX = patients(900)


def built(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make()


def tuned(encoder, **options):
    settings = {"finetune": True, "epochs": 3, "learning_rate": 0.01} | options
    return wmmd.InvariantClassifier(encoder=encoder, **settings)


@pytest.fixture
def winner(monkeypatch):
    """Makes the search choose the candidate at a given place."""

    rule = search.Method.rule

    def force(place):
        def only(method, table):
            return rule(
                method, table.assign(loss=table["loss"].where(table.index == table.index[place]))
            )

        monkeypatch.setattr(search.Method, "rule", only)

    return force


def test_a_fine_tune_that_ruins_the_encoder_gives_the_frozen_model(monkeypatch):
    def ruin(model, *_, **__):
        for weights in model.parameters():
            weights.data.zero_()

    monkeypatch.setattr(finetune, "train", ruin)
    encoder = built(lambda: nn.Linear(2, 8))
    model = tuned(encoder).fit(X, Y, AUX)
    frozen = wmmd.InvariantClassifier(encoder=encoder).fit(X, Y, AUX)
    assert (
        roc_auc_score(Y, model.decision_function(X))
        > roc_auc_score(Y, frozen.decision_function(X)) - 0.01
    )


def test_a_frozen_winner_is_the_frozen_model(winner):
    winner(2)
    encoder = built(lambda: nn.Linear(2, 8))
    model, frozen = (tuned(encoder, finetune=own).fit(X, Y, AUX) for own in (True, False))
    np.testing.assert_allclose(model.predict_proba(X), frozen.predict_proba(X))
    assert not model.featuriser_.others and "the encoder is as given" in " ".join(model.notes_)


def test_a_fine_tune_learns_what_the_frozen_features_lack():
    encoder = nn.Linear(2, 1, bias=False)
    encoder.weight.data = torch.tensor([[0.0, 1.0]])  # the reading, and not the marker
    x, y, _ = patients(2000, 0.5, seed=1)
    found = [
        roc_auc_score(
            y, tuned(encoder, finetune=own, learning_rate=0.1).fit(X, Y, AUX).decision_function(x)
        )
        for own in (False, True)
    ]
    assert found[0] < 0.6 and found[1] > 0.88


@pytest.mark.parametrize("place, copies", [(-3, 3), (-2, 4), (-1, 4)])
def test_each_tuned_winner_is_stored_whole(winner, tmp_path, place, copies):
    winner(place)
    model = tuned(built(lambda: nn.Linear(2, 8))).fit(X, Y, AUX)
    assert model.n_features_in_ == model.featuriser_.transform(X).shape[1] == 8 * copies
    assert roc_auc_score(Y, model.decision_function(X)) > 0.88
    model.save(tmp_path)
    for again in (wmmd.load(tmp_path, encoder=nn.Linear(2, 8)), pickle.loads(pickle.dumps(model))):
        assert torch.equal(unchecked_scores(again, X), unchecked_scores(model, X))


def test_a_blend_predicts_the_sum_on_which_it_was_judged(winner):
    scores = {}
    for place in (-3, -2, -1):
        winner(place)
        model = tuned(built(lambda: nn.Linear(2, 8))).fit(X, Y, AUX)
        scores[place] = model._ensemble(model.featuriser_.transform(X))
    alone, half, whole = scores.values()
    factor = whole[:, :2].norm() / alone[:, :2].norm()
    torch.testing.assert_close(whole[:, :2], factor * alone[:, :2])
    torch.testing.assert_close(whole[:, 2:], half[:, 2:])
    frozen = 2 * half[:, :2] - whole[:, :2]
    assert 0.8 < frozen.diff().std() / whole[:, :2].diff().std() < 1.25


def test_three_networks_are_trained_and_each_row_is_held_out_once(monkeypatch):
    sizes, train = [], finetune.train
    monkeypatch.setattr(
        finetune, "train", lambda m, x, *a, **k: sizes.append(len(x)) or train(m, x, *a, **k)
    )
    model = tuned(nn.Linear(2, 8)).fit(X, Y, AUX, validation=torch.arange(900) < 100)
    assert len(sizes) == 3 and sum(sizes) == 2 * 900 and (model.candidates_["rows"] == 900).all()


def test_a_failure_is_not_hidden_behind_the_frozen_model(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(finetune, "train", broken)
    with pytest.raises(ValueError, match="fine-tuning failed.*out of memory"):
        tuned(nn.Linear(2, 8)).fit(X, Y, AUX)


class Seeing(nn.Conv2d):
    slopes = []

    def forward(self, x):
        if self.training:
            Seeing.slopes += (x[..., -1] - x[..., 0]).float().mean((1, 2)).tolist()
        return super().forward(x)


@pytest.mark.parametrize(
    "augment, suffix, cropped, mirrored",
    [
        ("auto", "png", True, True),
        ("auto", "dcm", True, False),
        (None, "png", False, False),
        (v2.RandomHorizontalFlip(), "png", False, True),
    ],
)
def test_what_the_network_is_shown(monkeypatch, tmp_path, augment, suffix, cropped, mirrored):
    ramp = to_pil_image((16 * torch.arange(16)).byte().expand(3, 16, 16))
    ramp.save(file := tmp_path / "a.png")
    monkeypatch.setattr(finetune, "is_dicom", lambda path: suffix == "dcm")
    Seeing.slopes = []
    model = tuned(Seeing(3, 2, 16), image_size=16, epochs=1, augment=augment)
    model.fit([file] * 120, torch.arange(120) % 2, torch.arange(120) // 2 % 2, units=False)
    slopes = np.array(Seeing.slopes)
    assert len(slopes) == 240 and (np.ptp(abs(slopes)) > 0.1) == cropped
    assert 0.3 < (slopes < 0).mean() < 0.7 if mirrored else (slopes > 0).all()


def test_a_transform_gives_the_same_model_twice_and_leaves_the_seed_alone():
    pixels, y, aux = (part[:200] for part in digits("train", 0.7))
    model = tuned(built(lambda: nn.Conv2d(3, 4, 16)), image_size=16, augment=v2.RandomRotation(20))
    state, pictures = torch.get_rng_state(), list(map(to_pil_image, pixels))
    first, second = (model.fit(pictures, y, aux).candidates_["loss"] for _ in range(2))
    assert first.equals(second) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "options, message",
    [
        ({"augment": "flips"}, "augment must be 'auto', None or a transform"),
        ({"augment": torch.flipud, "finetune": False}, "augment needs finetune=True"),
        ({"augment": torch.Tensor.double}, "gave torch.float64"),
        ({"method": "dfr"}, "does not fine-tune"),
    ],
)
def test_what_does_not_go_with_a_fine_tune_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        tuned(nn.Linear(2, 8), **options).fit(X, Y, AUX)


def test_a_convolution_that_also_feeds_a_skip_is_not_rescaled():
    class Skipping(nn.Sequential):
        def forward(self, x):
            return self[0](x) + self[1](self[0](x))

    network, x = Skipping(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4)), torch.randn(2, 3, 4, 4)
    before = network[0].weight.clone()
    with finetune.usual_scale(network, x):
        assert torch.equal(network[0].weight, before)
    with finetune.usual_scale(nn.Sequential(*network), x):
        assert abs(network[0].weight.square().mean() - 2 / 12) < 1e-6


def test_a_checkpoint_with_a_wrapped_encoder_resumes(tmp_path):
    def state(wrapped):
        inner = built(lambda: nn.Linear(2, 2)) if wrapped else nn.Linear(2, 2)
        model = nn.ModuleDict({"encoder": nn.ModuleDict({"encoder": inner}) if wrapped else inner})
        return model, torch.optim.Adam(model.parameters())

    old, new = state(True), state(False)
    trainer.save_checkpoint(tmp_path / "state", *old, seed=0, epochs=2)
    assert trainer.load_checkpoint(tmp_path / "state", *new, seed=0) == 2
    assert torch.equal(new[0]["encoder"].weight, old[0]["encoder"]["encoder"].weight)
