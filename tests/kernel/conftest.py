"""These tests need only pytest and the package, so that they run on a bare GPU machine."""

import warnings
from functools import partial
from importlib.util import find_spec

import pytest
import torch

import wmmd

GPU = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def no_falling_back():
    """A test of Triton must not pass on the strength of the torch back end."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "wmmd uses its slower torch back end")
        yield


@pytest.fixture(params=["cpu", "triton", "torch"])
def backend(request):
    needs = {"cpu": "numba", "triton": "triton", "torch": "torch"}[request.param]
    if find_spec(needs) is None:
        pytest.skip(f"{needs} is not installed")
    return request.param


@pytest.fixture
def device(backend):
    return "cuda" if GPU and backend != "cpu" else "cpu"


@pytest.fixture
def mmd2(backend, device):
    """`wmmd.mmd2` on one back end, taking and returning CPU tensors."""
    return lambda x, *args, **options: wmmd.mmd2(
        x.to(device), *args, backend=backend, **options
    ).cpu()


@pytest.fixture
def agrees(mmd2):
    """Assert the accuracy that docs/loss.md promises, against the float64 reference."""

    def check(x, groups, weights=None, floor=0.0, **options):
        results = []
        for function, dtype in (
            (mmd2, x.dtype),
            (partial(wmmd.mmd2, backend="reference"), torch.float64),
        ):
            leaf = x.detach().to(dtype).requires_grad_()
            value = function(leaf, groups, weights, **options)
            results.append((value.detach(), torch.autograd.grad(value.sum(), leaf)[0].double()))
        (value, gradient), (exact, exact_gradient) = results
        assert ((value - exact).abs() <= 1e-5 * exact.abs().clamp_min(floor)).all()
        assert (gradient - exact_gradient).norm() <= 1e-5 * exact_gradient.norm() + 1e-30
        with torch.no_grad():
            alone = mmd2(x, groups, weights, **options)
        assert ((alone - exact).abs() <= 1e-5 * exact.abs().clamp_min(floor)).all()

    return check
