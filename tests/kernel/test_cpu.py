"""What only the CPU back end has to get right."""

import logging
import math

import pytest
import torch

import wmmd
from wmmd.kernel.mmd import _cpu_median, median_distance

numba = pytest.importorskip("numba")

KINDS = {
    "plain": lambda x: x,
    "offset": lambda x: x + 1e4,
    "repeats": lambda x: x[torch.arange(len(x)) // 3],
    "binary": lambda x: (x > 1).float(),
    "clusters": lambda x: x + 1e6 * (torch.arange(len(x)) % 5 == 0)[:, None],
    "saturated": lambda x: (30 * x - 60).sigmoid(),
    "huge": lambda x: x * 1e25,
    "a NaN": lambda x: x.index_fill(0, torch.tensor([0]), math.nan),
    "strided float64": lambda x: x.double().T.contiguous().T,
}


@pytest.mark.parametrize("n, d", [(1, 3), (2, 1), (33, 1), (64, 300), (256, 32), (1500, 7)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.grid(8)
def test_the_quick_median_is_the_same_to_rounding(n, d, kind):
    x = KINDS[kind](torch.randn(n, d, generator=torch.Generator().manual_seed(0)))
    assert math.isclose(_cpu_median(x), median_distance(x), rel_tol=4 * torch.finfo(x.dtype).eps)


@pytest.mark.parametrize("n, d", [(200, 300), (1100, 9)])
def test_threads_agree_when_a_job_starts_again(n, d):
    x = KINDS["clusters"](torch.randn(n, d, generator=torch.Generator().manual_seed(0)))
    x, before, found = x.requires_grad_(), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 2):
            torch.set_num_threads(threads)
            found += torch.autograd.grad(wmmd.mmd2(x, torch.arange(n) % 2, sigma=d**0.5), x)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(found[1], found[2]) and (found[0] - found[1]).norm() < 1e-6 * found[0].norm()


def test_compiling_is_announced_once(caplog):
    from wmmd.kernel import simd

    simd._say_compiling.cache_clear()
    double = simd.announced(numba.njit(lambda x: 2 * x))
    with caplog.at_level(logging.WARNING, "wmmd"):
        assert double(1) == double(1.0) == 2
    assert caplog.text.count("Compiling") == 1


@pytest.mark.parametrize(
    "system, asked, expected",
    [("darwin", "default", "workqueue"), ("darwin", "tbb", "tbb"), ("linux", "default", "default")],
)
def test_macos_gets_numbas_own_threads(monkeypatch, system, asked, expected):
    from wmmd.kernel import cpu

    cpu._pool_size()  # the pool starts as this machine wants it
    with monkeypatch.context() as patch:
        patch.setattr(numba.config, "THREADING_LAYER", asked)
        patch.setattr(cpu.sys, "platform", system)
        cpu._pool_size.__wrapped__()
        chosen = numba.config.THREADING_LAYER
    assert chosen == expected


@pytest.mark.parametrize("backend", ["cpu"])
def test_one_feature_with_mixed_strata_and_unused_labels(agrees):
    generator = torch.Generator().manual_seed(0)
    groups, strata = 20 * torch.randint(3, (2, 600), generator=generator)
    agrees(torch.randn(600, generator=generator) + groups / 20, groups, sigma=1, strata=strata)


@pytest.mark.parametrize("sizes", [(128, 128), (100, 300, 1, 199), (7,) * 40])
@pytest.mark.parametrize("backend", ["cpu"])
def test_rows_that_come_stratum_by_stratum(agrees, sizes):
    """Tiles between strata are skipped, and the last case has more cells than rows."""
    generator = torch.Generator().manual_seed(0)
    strata = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    x = torch.randn(len(strata), 5, generator=generator)
    groups = torch.randint(9, strata.shape, generator=generator)
    for sigma in (1, 10):
        agrees(x, groups, sigma=sigma, strata=strata)
