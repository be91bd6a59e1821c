import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import wmmd

GENERATOR = torch.Generator().manual_seed(0)
Y = torch.arange(300) % 3
SITE = torch.where(torch.rand(300, generator=GENERATOR) < 0.7, Y % 2, 1 - Y % 2)
LOGITS, FEATURES = torch.randn(2, 300, 3, generator=GENERATOR)
NAMES = np.array(["north", "south"])[SITE]


def loss(aux_train=SITE, aux=SITE, y=Y, logits=LOGITS, features=FEATURES, y_train=Y, **options):
    return wmmd.InvariantLoss(y_train, aux_train, **options)(logits, y, aux, features)


def test_without_its_penalty_it_is_cross_entropy_with_offsets():
    counts = torch.tensor(pd.crosstab(SITE.numpy(), Y.numpy()).to_numpy()) + 0.5
    offsets = (counts / counts.sum(1, keepdim=True)).log()
    torch.testing.assert_close(loss(alpha=0), cross_entropy(LOGITS + offsets[SITE], Y))


@pytest.mark.parametrize("on_features", [False, True])
def test_the_penalty_sees_the_site_and_not_the_label_or_the_scale(on_features):
    def penalty(z):
        given = {"features": z} if on_features else {"logits": z, "features": None}
        return loss(**given) - loss(**given, alpha=0)

    direction = torch.tensor([3.0, 0, -3])
    assert penalty(FEATURES + SITE[:, None] * direction) > 10 * penalty(FEATURES) > 0
    for same in (FEATURES + Y[:, None] * direction, FEATURES / 100):
        torch.testing.assert_close(penalty(same), penalty(FEATURES), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "aux_train, aux",
    [
        (NAMES, tuple(NAMES.tolist())),
        (pd.Series(NAMES, dtype="category"), NAMES),
        (SITE.numpy() * 10**15 - 1, SITE * 10**15 - 1),
        (SITE.bool(), SITE.bool()),
        (SITE.float(), SITE.int()),
        (SITE, SITE.float()[:, None]),
        (torch.stack([SITE, SITE], 1),) * 2,
    ],
)
def test_any_spelling_of_the_sites(aux_train, aux):
    torch.testing.assert_close(loss(aux_train, aux), loss())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_variants_of_a_name_are_one_site():
    untidy = [name.upper() if k % 7 == 0 else name for k, name in enumerate(NAMES.tolist())]
    torch.testing.assert_close(loss(untidy, untidy), loss())


def test_a_row_with_no_site_still_teaches_the_label():
    site, logits = SITE.float().where(torch.arange(300) > 20, torch.nan), LOGITS.clone()
    features = FEATURES.clone().requires_grad_()
    loss(site, site, logits=logits.requires_grad_(), features=features).backward()
    assert logits.grad.abs().sum(1).min() > 0 and features.grad.isfinite().all()


@pytest.mark.parametrize("objective", ["auto", "paper"])
@pytest.mark.parametrize("rows", [[0], [0, 3], [0, 1, 2]])
def test_tiny_batches_and_half_precision(objective, rows):
    logits = LOGITS[rows].bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        value = loss(SITE, SITE[rows], Y[rows], logits, logits[..., None], objective=objective)
    value.backward()
    assert value.shape == () and value.dtype == torch.float32 and logits.grad.isfinite().all()


def test_one_logit_is_two():
    y, logit = Y % 2, LOGITS[:, :1]
    two = loss(y_train=y, y=y, logits=torch.cat([0 * logit, logit], 1), features=None)
    torch.testing.assert_close(
        loss(y_train=y, y=y.float()[:, None], logits=logit, features=None), two
    )


def test_it_compiles_as_one_graph():
    criterion = wmmd.InvariantLoss(Y, SITE)
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(LOGITS, Y, SITE, FEATURES), loss())


@pytest.mark.parametrize(
    "change, message",
    [
        ({"aux_train": SITE[:5]}, "300 labels and 5 aux"),
        ({"aux_train": FEATURES[:, 0]}, "looks continuous"),
        ({"y_train": NAMES}, "number the classes from 0"),
        ({"y_train": 0 * Y}, "one class"),
        ({"aux": NAMES}, "does not: 'north'"),
        ({"aux": SITE[:1]}, "one aux value a row"),
        ({"features": FEATURES[:5]}, "'features': 5"),
        ({"logits": LOGITS[:, :2]}, r"shaped \(rows, 3\)"),
        ({"y": Y - 100}, "numbers of classes"),
        ({"y": Y / 2}, "numbers of classes"),
        ({"objective": "mmd"}, "'auto' or 'paper'"),
        ({"objective": "paper", "features": None}, "give it as features"),
        ({"alpha": -1}, "not negative"),
        ({"sigma": "median"}, "sigma must be a number"),
    ],
)
def test_errors_name_their_cause(change, message):
    with pytest.raises(ValueError, match=message):
        loss(**change)


def test_a_head_that_starts_near_zero_learns():
    x, y, aux = wmmd.datasets.patients(4000)
    new_x, new_y, _ = wmmd.datasets.patients(4000, agreement=0.1, seed=1)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        net = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
        torch.nn.init.zeros_(net[2].bias)
        torch.nn.init.normal_(net[2].weight, std=2e-5)
        batches = torch.randint(4000, (600, 64))
    optimiser, criterion = torch.optim.AdamW(net.parameters(), 1e-3), wmmd.InvariantLoss(y, aux)
    for batch in batches:
        optimiser.zero_grad()
        criterion(net(x[batch]), y[batch], aux[batch]).backward()
        optimiser.step()
    assert roc_auc_score(new_y, net(new_x).diff().detach()) > 0.9  # the marker allows 0.92


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo().min, -1e9, -1e4])
def test_a_masked_class_is_as_if_absent(mask):
    logits = torch.cat([LOGITS, torch.full((300, 1), mask)], 1).requires_grad_()
    value = loss(logits=logits, features=None)
    value.backward()
    torch.testing.assert_close(value, loss(features=None))
    assert logits.grad.isfinite().all() and not logits.grad[:, 3].any()


@pytest.mark.parametrize("objective", ["auto", "paper"])
@pytest.mark.parametrize("index, aux", [(-100, SITE), (255, NAMES)])
def test_an_ignored_row_is_as_if_absent(objective, index, aux):
    kept = torch.arange(300) % 7 > 0
    y, features = Y.where(kept, index), FEATURES.where(kept[:, None], torch.nan)
    found = loss(aux, aux, y, LOGITS, features, y, objective=objective, ignore_index=index)
    rest = SITE[kept], SITE[kept], Y[kept], LOGITS[kept], FEATURES[kept], Y[kept]
    torch.testing.assert_close(found, loss(*rest, objective=objective))
    assert loss(y=0 * Y - 100, aux=SITE + 5, objective=objective) == 0


def test_label_smoothing_is_that_of_cross_entropy():
    even = torch.arange(300) // 3 % 2
    expected = cross_entropy(LOGITS, Y, label_smoothing=0.1)
    torch.testing.assert_close(loss(even, even, alpha=0, label_smoothing=0.1), expected)


@pytest.mark.parametrize("size", [300, 149, 2, 1])
@pytest.mark.parametrize("form", ["tuple", "dict", "tensor", "rows"])
def test_several_columns_as_a_data_loader_gives_them(size, form):
    ward = torch.arange(300) // 3 % 2
    frame = pd.DataFrame({"site": SITE if form == "tensor" else NAMES, "ward": ward})
    rows = list(frame.itertuples(index=False, name=None))
    items = {
        "dict": frame[["ward", "site"]].to_dict("records"),
        "tensor": torch.stack([SITE, ward], 1).float(),
    }.get(form, rows)
    criterion, crossed = wmmd.InvariantLoss(Y, frame), wmmd.InvariantLoss(Y, 2 * SITE + ward)
    loader = DataLoader(items, size, collate_fn=pd.DataFrame if form == "rows" else None)
    for aux, at in list(zip(loader, torch.arange(300).split(size), strict=True))[:4]:
        expected = crossed(LOGITS[at], Y[at], (2 * SITE + ward)[at])
        torch.testing.assert_close(criterion(LOGITS[at], Y[at], aux), expected)


def test_a_batch_as_a_list_of_rows_is_refused():
    rows = list(zip(NAMES.tolist(), (torch.arange(300) // 3 % 2).tolist(), strict=True))
    with pytest.raises(ValueError, match="read as the columns of aux: give rows as an array"):
        wmmd.InvariantLoss(Y, rows)(LOGITS, Y, rows)


@pytest.mark.parametrize("objective", ["auto", "paper"])
@pytest.mark.parametrize("known, new", [(SITE, SITE + 7), (NAMES, ["east"] * 300)])
def test_in_eval_a_new_site_is_unknown(objective, known, new):
    criterion = wmmd.InvariantLoss(Y, known, objective=objective)
    with pytest.raises(ValueError, match="call eval"):
        criterion(LOGITS, Y, new, FEATURES)
    torch.testing.assert_close(criterion.eval()(LOGITS, Y, new, FEATURES), cross_entropy(LOGITS, Y))


@pytest.mark.parametrize("objective", ["auto", "paper"])
@pytest.mark.parametrize("sampler", ["cells", "classes", "cells, later"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # the short way, and the long
@pytest.mark.grid(3)
def test_the_offsets_follow_the_sampler(objective, sampler, dtype):
    x, y, site = wmmd.datasets.patients(2000, 0.9, prevalence=0.3)
    by_cell = 1 / (2 * y + site).bincount()[2 * y + site]
    chance = 1 / y.bincount()[y] if sampler == "classes" else by_cell
    criterion = wmmd.InvariantLoss(y, site, objective=objective, alpha=0.1)
    generator, slopes = torch.Generator().manual_seed(0), torch.zeros(3, 2, dtype=dtype)
    x = torch.cat([x - x.mean(0), torch.ones(2000, 1)], 1).to(dtype)
    optimiser = torch.optim.Adam([slopes.requires_grad_()], 0.02)
    for step in range(600):
        is_even = sampler.endswith("later") and step < 200
        rows = (chance**0 if is_even else chance).multinomial(64, True, generator=generator)
        optimiser.zero_grad()
        logits = x[rows] @ slopes
        criterion(logits, y[rows], site[rows], logits).backward()
        optimiser.step()
    marker, reading, _ = slopes.detach().diff()[:, 0]
    assert marker > 1 and abs(reading) < 0.1 * marker


def test_even_batches_and_validation_leave_the_offsets_alone():
    criterion, logits = wmmd.InvariantLoss(Y, SITE), LOGITS.clone().requires_grad_()
    first, generator = criterion(logits, Y, SITE), torch.Generator().manual_seed(0)
    for rows in torch.randint(300, (300, 32), generator=generator):
        criterion(logits[rows], Y[rows], SITE[rows])
        with torch.no_grad():
            criterion(LOGITS[Y == 0], Y[Y == 0], SITE[Y == 0])
    assert criterion(logits, Y, SITE) == first and not criterion.state_dict()
