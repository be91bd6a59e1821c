import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import wmmd
from wmmd.kernel.mmd import median_distance
from wmmd.kernel.pairs import pair_up

GROUPS = torch.arange(14) % 3


def rows(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0), dtype=dtype)


@pytest.mark.parametrize("name", ["cpu", "torch", "reference"])
@pytest.mark.parametrize("unbiased", [False, True])
def test_gradcheck_in_x_and_weights(name, unbiased):
    pytest.importorskip("numba")
    x = rows(14, 3, dtype=torch.float64).requires_grad_()
    weights = rows(14, dtype=torch.float64).exp().requires_grad_()
    options = {"sigma": [0.4, 2], "strata": torch.arange(14) % 2, "unbiased": unbiased}
    assert torch.autograd.gradcheck(
        lambda x, w: wmmd.mmd2(x, GROUPS, w, backend=name, **options), (x, weights)
    )


def test_weight_gradient_without_x(mmd2):
    x, weights = rows(40, 3), rows(40).exp().requires_grad_()
    groups = torch.arange(40) % 3
    exact = wmmd.mmd2(x, groups, weights, sigma=2, backend="reference")
    found = mmd2(x, groups, weights, sigma=2)
    torch.testing.assert_close(*(torch.autograd.grad(v, weights) for v in (found, exact)))


def test_batch_with_its_own_groups_and_bandwidths(agrees):
    groups = torch.stack([GROUPS, GROUPS.flip(0), GROUPS % 2])
    agrees(rows(3, 14, 5), groups, sigma=torch.tensor([[1.0], [2.0], [30.0]]))
    agrees(rows(2, 14, 140), GROUPS, rows(2, 14).exp(), sigma="median")


def test_one_dimensional_and_strided_input(agrees):
    agrees(rows(14), GROUPS, sigma=1)
    agrees(rows(5, 28).T[::2], GROUPS.repeat_interleave(2)[::2], sigma=2)


@pytest.mark.parametrize(
    "groups, weights, strata",
    [
        ([0] * 14, None, None),
        (GROUPS, GROUPS == 0, None),
        (GROUPS, None, GROUPS),
        (GROUPS, [0] * 14, None),
    ],
)
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.grid(4)
def test_nothing_to_compare_gives_zero(mmd2, groups, weights, strata, unbiased):
    x = rows(14, 3).requires_grad_()
    value = mmd2(x, groups, weights, sigma=1, strata=strata, unbiased=unbiased)
    value.backward()
    assert value == 0 and (x.grad == 0).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("groups", [GROUPS, 0 * GROUPS])
@pytest.mark.parametrize("d", [1, 200])
@pytest.mark.grid(8)
def test_nan_is_never_hidden(mmd2, bad, groups, d):
    x, weights = rows(14, d), torch.arange(14.0)
    x[0, -1] = bad  # in a row with no weight
    assert mmd2(x, groups, weights, sigma=1).isnan()
    assert mmd2(x, groups, weights, sigma="median").isnan()
    assert wmmd.mmd2(x, groups, weights, sigma=1, backend="reference").isnan()


def test_median_survives_duplicates_and_constants(mmd2):
    assert median_distance(torch.tensor([[0.0]] * 50 + [[3.0]])) == 3
    assert mmd2(torch.ones(14, 2), GROUPS, sigma="median") == 0
    assert mmd2(torch.ones(1, 2), [0], sigma="median") == 0
    x = rows(3000, 4)
    assert median_distance(x) == median_distance(x.flip(0))


def test_result_is_repeatable_in_deterministic_mode(mmd2):
    x = rows(90, 20).requires_grad_()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (
            torch.autograd.grad(mmd2(x, torch.arange(90) % 2, sigma="median"), x)[0] for _ in "ab"
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, second)


@pytest.mark.grid(1)
def test_opcheck(backend, device):
    weights = rows(1, 14).double().exp().to(device)
    u, *rest = pair_up(GROUPS[None].to(device), weights, None)
    x = rows(1, 14, 3).to(device).requires_grad_()
    arguments = x, u.requires_grad_(), *rest, weights[:, :1].clone(), backend, True
    report = torch.library.opcheck(torch.ops.wmmd.pair_sum.default, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "compiler, options",
    [
        pytest.param("inductor", {"sigma": 2.0}, marks=pytest.mark.exhaustive),
        ("aot_eager", {"sigma": "median", "unbiased": True}),
    ],
)
def test_compiles_as_one_graph(backend, device, compiler, options):
    x, groups = rows(14, 3).to(device).requires_grad_(), GROUPS.to(device)
    loss = wmmd.MMDLoss(backend=backend, **options)
    arguments = x, groups, rows(14).exp().to(device), torch.arange(14, device=device) % 2
    values = loss(*arguments), torch.compile(loss, fullgraph=True, backend=compiler)(*arguments)
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, x) for value in values))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_host_never_waits_for_the_gpu():
    x, groups = rows(500, 40).cuda().requires_grad_(), torch.arange(500).cuda() % 2
    weights = rows(500).exp().cuda()
    wmmd.mmd2(x, groups, weights, sigma=3).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        wmmd.mmd2(x, groups, weights, sigma=[3, 5], strata=groups.roll(1)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"groups": GROUPS[:5]}, "groups has shape"),
        ({"groups": GROUPS / 2}, "groups must be labels"),
        ({"groups": ["a", None] * 7}, "groups has missing"),
        ({"weights": torch.ones(14, 1)}, "weights has shape"),
        ({"weights": -torch.ones(14)}, "not negative"),
        ({"weights": torch.full((14,), torch.nan)}, "weights must be finite"),
        ({"strata": [1, 2]}, "strata has shape"),
        ({"sigma": -1}, "sigma must be positive"),
        ({"sigma": [1, float("nan")]}, "sigma must be positive"),
        ({"sigma": "mean"}, "or 'median'"),
        ({"sigma": torch.ones((), requires_grad=True)}, "sigma gets no gradient"),
        ({"backend": "gpu"}, "backend must be"),
        ({"x": torch.ones(0, 3)}, "not empty"),
    ],
)
def test_errors_name_their_cause(change, message):
    backend = "auto" if find_spec("numba") else "reference"
    with pytest.raises(ValueError, match=message):
        wmmd.mmd2(**{"x": rows(14, 3), "groups": GROUPS, "sigma": 1, "backend": backend, **change})


def test_works_without_triton_and_keeps_the_thread_count():
    pytest.importorskip("numba")
    script = """
import sys
sys.modules["triton"] = None
import torch, wmmd
torch.set_num_threads(1)
assert wmmd.mmd2(torch.randn(600, 40), torch.arange(600) % 2, sigma=5) > 0
assert torch.get_num_threads() == 1
try:
    wmmd.mmd2(torch.randn(4), [0, 1, 0, 1], sigma=1, backend="triton")
except ImportError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "needs the triton package" in done.stdout, done.stderr


def test_a_kept_graph_gives_the_same_gradient_twice(mmd2):
    x = rows(14, 3).requires_grad_()
    loss = 3 * mmd2(x, GROUPS, sigma=1)
    first = torch.autograd.grad(loss, x, retain_graph=True)[0].clone()
    assert torch.equal(first, torch.autograd.grad(loss, x)[0])


def test_a_second_derivative_is_refused(mmd2):
    x = rows(14, 3).requires_grad_()
    (gradient,) = torch.autograd.grad(mmd2(x, GROUPS, sigma=1), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.square().sum().backward()
