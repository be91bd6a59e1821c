import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import cross_entropy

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
