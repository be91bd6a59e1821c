import math
import random

import pytest
import torch

import wmmd


def problem(n, d, seed=0, groups=2):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randperm(n, generator=generator) % groups
    weights = 10 ** (4 * torch.rand(n, generator=generator))
    return torch.randn(n, d, generator=generator), labels, weights


@pytest.mark.parametrize(
    "n, d",
    [
        (2, 1),
        (3, 2),
        (17, 15),
        (33, 17),
        (65, 33),
        (64, 128),
        (31, 129),
        (19, 2051),
        (257, 3),
        (259, 130),
    ],
)
@pytest.mark.grid(6)
def test_awkward_sizes(agrees, n, d):
    agrees(*problem(n, d), sigma=math.sqrt(d))


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.grid(6)
def test_random_problems(agrees, seed):
    draw = random.Random(seed)
    n, d = draw.randint(8, 100), draw.choice([1, 2, 5, 16, 40, 64, 100])
    x, groups, weights = problem(n, d, seed, groups=draw.choice([2, 2, 3, 5]))
    low = 0.3 * math.sqrt(d)
    sigmas = [low, 1000, low * (1000 / low) ** draw.random()]
    agrees(
        x + draw.choice([0, 100]),
        groups,
        draw.choice([None, weights]),
        sigma=[*sigmas, sigmas][seed % 4],
        strata=draw.choice([None, torch.arange(n) % 3]),
    )


@pytest.mark.parametrize("n, d", [(1500, 1), (1111, 2), (1027, 16), (700, 200), (64, 2048)])
@pytest.mark.parametrize("scale", [0.3, 1, None])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.grid(6)
def test_large_sorted_groups_from_one_distribution(agrees, backend, device, n, d, scale, weighted):
    """The hardest case: the sums cancel most, and their rounding errors line up."""
    if backend == "triton" and device == "cpu":  # the interpreter is slow, so it gets a few tiles
        n, d = (33, 257) if d > n else (n // 9, min(d, 129))
    x, _, weights = problem(n, d)
    sigma = scale * math.sqrt(d) if scale else 1000
    agrees(x + 100, torch.arange(n) > n // 3, weights if weighted else None, sigma=sigma)


@pytest.mark.parametrize("n, d", [(40, 8), (20, 200)])
@pytest.mark.grid(3)
def test_duplicates_and_far_clusters(agrees, n, d):
    x, groups, weights = problem(n, d)
    agrees(torch.cat([x[:-5], x[:5]]), groups, weights, sigma=0.3 * math.sqrt(d))
    agrees(x + 1e3 * (torch.arange(n) % 3)[:, None], groups, weights, sigma=math.sqrt(d))


@pytest.mark.grid(2)
def test_far_clusters_across_tiles(agrees):
    x, groups, weights = problem(258, 129)
    x[[0, 1, 257]] += 300
    agrees(x, groups, weights, sigma=40)


AWKWARD = {
    "outlier": lambda x: x + 1e4 * (torch.arange(len(x)) == 3)[:, None],
    "sentinel": lambda x: x.index_fill(0, torch.tensor([0]), 3e38),
    "heavy tails": lambda x: x / x.flip(0),
    "sorted clusters": lambda x: x + 1e3 * (torch.arange(len(x)) * 3 // len(x))[:, None],
    "last rows repeat": lambda x: torch.cat([5 * x[:-12], 5 * x[-12] + x[-12:] / 100]),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("n, d", [(700, 1), (600, 5), (301, 40), (70, 200)])
@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.grid(9)
def test_awkward_rows(agrees, backend, device, n, d, kind):
    n = n // 10 + 20 if backend == "triton" and device == "cpu" else n
    x, groups, weights = problem(n, d, groups=3)
    options = {"sigma": [math.sqrt(d), 7] if d == 5 else math.sqrt(d)}
    strata = torch.arange(n) % 2 if d < 40 else None
    agrees(AWKWARD[kind](x), groups, weights, strata=strata, **options)


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize("d", [1, 20])
@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_awkward_rows_in_float64(name, d, kind):
    if name == "cpu":
        pytest.importorskip("numba")
    x, groups, weights = problem(520, d)
    x = AWKWARD[kind](x).double().requires_grad_()
    values = [wmmd.mmd2(x, groups, weights, sigma=3, backend=b) for b in (name, "reference")]
    found, exact = (torch.autograd.grad(value, x)[0] for value in values)
    assert abs(values[0] / values[1] - 1) < 1e-11 and (found - exact).norm() < 1e-11 * exact.norm()


@pytest.mark.parametrize("d", [2, 40])
@pytest.mark.parametrize("far_rows", [1, 5])
@pytest.mark.grid(4)
def test_far_rows_at_a_wide_bandwidth(agrees, backend, device, d, far_rows):
    """They drag the mean far from the others, but by too few bandwidths to make a pair delicate."""
    n = 150 if backend == "triton" and device == "cpu" else 1000
    x, _, _ = problem(n, d)
    x[:far_rows] = 2e4 * (1 + torch.arange(far_rows))[:, None] / math.sqrt(d)
    agrees(x, torch.arange(n) > n // 3, sigma=1000)


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_far_clusters_in_extreme_units(agrees, unit):
    x, groups, weights = problem(40, 3)
    agrees(AWKWARD["sorted clusters"](x) * unit, groups, weights, sigma=2 * unit)


@pytest.mark.parametrize("size", [1e-30, 1e10, 1e30, 3e38])
@pytest.mark.parametrize("sigma", [1e-6, 1, 1e6])
@pytest.mark.grid(4)
def test_finite_input_is_never_nan_or_negative(mmd2, size, sigma):
    x, groups, weights = problem(12, 3)
    x = (x.clamp(-1, 1) * size).requires_grad_()
    value = mmd2(x, groups, weights, sigma=sigma)
    value.backward()
    assert 0 <= value <= 2 and x.grad.isfinite().all()


@pytest.mark.parametrize("sigma", [1, 4, 1000])
def test_identical_groups_give_zero(mmd2, sigma):
    x, _, weights = problem(45, 16)
    value = mmd2(x.repeat(2, 1), torch.arange(90) < 45, weights.repeat(2), sigma=sigma)
    assert 0 <= value <= 1e-6 * min(1, 16 / sigma**2) / 45


@pytest.mark.parametrize("sigma", [3, 1000, "median"])
@pytest.mark.grid(3)
def test_row_order_does_not_matter(mmd2, sigma):
    x, groups, weights = problem(90, 9)
    order = groups.argsort()
    torch.testing.assert_close(
        mmd2(x, groups, weights, sigma=sigma),
        mmd2(x[order], groups[order], weights[order], sigma=sigma),
        rtol=2e-6,
        atol=0,
    )


@pytest.mark.grid(1)
def test_tile_size_does_not_matter(backend, device, monkeypatch):
    from wmmd.kernel.pairs import pair_up

    x, groups, weights = (t[None].to(device) for t in problem(100, 20))
    inputs = (
        x,
        pair_up(groups, weights.double(), None),
        torch.full_like(x[:, 0, :1], 4).double(),
        True,
    )
    if backend == "cpu":
        from wmmd.kernel.cpu import cpu_pass

        arrays = x.numpy(), tuple(part.numpy() for part in inputs[1]), inputs[2].numpy(), True
        results = [[*map(torch.from_numpy, cpu_pass(*arrays, side))] for side in (32, 64, 256)]
    elif backend == "torch":
        from wmmd.kernel.pairs import torch_pass

        results = [torch_pass(*inputs, side) for side in (7, 64, 256)]
    else:
        from wmmd.kernel.gpu import Launch, triton_pass

        results = []
        for launch in (Launch(16, 32, 0, False), Launch(64, 16, 0, True), Launch(32, 16, 2, False)):
            monkeypatch.setattr(Launch, "for_shape", lambda n, d, launch=launch: launch)
            results.append(triton_pass(*inputs))
    for result in results[1:]:
        for found, first in zip(result, results[0], strict=True):
            assert (found - first).norm() < 2e-6 * first.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_in_float32(mmd2, device, dtype):
    x, groups, weights = problem(70, 24)
    x = x.to(dtype).requires_grad_()
    exact = wmmd.mmd2(x.double(), groups, weights, sigma=100, backend="reference")
    with torch.autocast(device, dtype):
        value = mmd2(x, groups, weights, sigma=100)
    value.backward()
    assert value.dtype == torch.float32 and x.grad.dtype == dtype
    assert abs(value / exact - 1) < 1e-5


def test_unbiased(agrees):
    x, groups, weights = problem(60, 4, groups=3)
    groups[0] = 7  # a group of one row
    agrees(
        x + groups[:, None],
        groups,
        weights,
        sigma=[2, 9],
        strata=torch.arange(60) % 2,
        unbiased=True,
    )


@pytest.mark.grid(1)
def test_one_feature_with_strata_and_bandwidths(agrees, backend, device):
    n = 100 if backend == "triton" and device == "cpu" else 1200
    x, groups, weights = problem(n, 1, groups=3)
    agrees(x, groups, weights, sigma=[0.3, 50], strata=torch.arange(n) % 4)
    agrees(x + groups[:, None], groups, weights, sigma=1, unbiased=True)
    x[0] = 1e4
    agrees(x, groups, weights, sigma=1)
