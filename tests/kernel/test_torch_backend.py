"""The torch back end serves devices that we can't test on, so these tests imitate their limits."""

from types import SimpleNamespace

import pytest
import torch

from wmmd.kernel import op, pairs


@pytest.fixture
def backend():
    return "torch"


@pytest.fixture
def problem():
    x = torch.randn(1100, 24, generator=torch.Generator().manual_seed(0))
    return x + 100, torch.arange(1100) > 400


@pytest.mark.parametrize(
    "is_cuda, dtype, serves, expected",
    [
        (True, torch.float16, True, "triton"),
        (True, torch.float32, False, "torch"),
        (True, torch.float64, True, "torch"),
        (False, torch.float32, True, "torch"),
    ],
)
def test_auto_takes_it_where_triton_cannot_serve(monkeypatch, is_cuda, dtype, serves, expected):
    monkeypatch.setattr(op, "_triton_serves", lambda device: serves)
    x = SimpleNamespace(is_cpu=False, is_cuda=is_cuda, dtype=dtype, device=None)
    assert op.best_backend(x) == expected


@pytest.mark.parametrize("sigma", [2, 5, 1000])
def test_without_float64_or_a_cpu_sized_tile(agrees, monkeypatch, problem, sigma):
    monkeypatch.setitem(pairs._TILE, "cpu", pairs._TILE["accelerator"])
    agrees(*problem, sigma=sigma)
    monkeypatch.setattr(pairs, "has_float64", lambda device: False)
    agrees(*(part[::4] for part in problem), sigma=sigma)


def test_when_the_user_allows_rough_products(agrees, device, problem):
    assert not pairs._rounds_products(torch.device(device))
    torch.set_float32_matmul_precision("medium")
    try:
        assert pairs._rounds_products(torch.device(device))
        agrees(*problem, sigma=5)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_small_batch_on_an_accelerator_is_never_read():
    x = torch.empty(4, 256, 32, device="meta")  # which has no values to read
    row = x[..., 0]
    labels = pairs.Pairs(row.double(), row, row.long(), row.long())
    witness, pull = pairs._sum_tiles(x, labels, x[:, :1, :1], x[:, 0, :1], True, 128)
    assert witness.shape == row.shape and pull.shape == x.shape
