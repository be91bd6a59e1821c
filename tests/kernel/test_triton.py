"""What only the Triton back end has to get right."""

import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import wmmd
from wmmd.kernel import op
from wmmd.kernel.pairs import pair_up

triton = pytest.importorskip("triton")


@pytest.fixture
def backend():
    return "triton"


class Launches(TorchDispatchMode):
    """Lists every torch operation that does more than allocate or view."""

    def __init__(self):
        super().__init__()
        self.names, self.in_triton = [], False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not (self.in_triton or function.is_view or "empty" in function.__name__):
            self.names.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("n, d", [(64, 2048), (130, 16)])
@pytest.mark.grid(1)
def test_forward_and_backward_make_ten_launches_at_most(device, monkeypatch, n, d):
    from wmmd.kernel import gpu

    x, rows = torch.randn(n, d, device=device, requires_grad=True), torch.arange(n, device=device)
    groups, weights, strata = rows % 2, 1.0 + rows, rows % 3
    kind, launches = type(gpu._fused_pass), Launches()
    run = kind.run

    def counted(kernel, *args, **options):
        launches.names.append(kernel.fn.__name__)
        launches.in_triton = True  # the interpreter makes copies of its own
        run(kernel, *args, **options)
        launches.in_triton = False

    monkeypatch.setattr(kind, "run", counted)
    with launches:
        value = wmmd.mmd2(x, groups, weights, sigma=math.sqrt(d), strata=strata, backend="triton")
        torch.autograd.grad(value, x)
    # On a CPU, a read takes the place of the check of the weights, and of the backward product.
    assert "_fused_pass" in launches.names and len(launches.names) <= 10, launches.names


@pytest.mark.parametrize("n", [1, 33, 1030])
@pytest.mark.parametrize("labels", [[0, 1], [-(2**63), -1, 5, 2**63 - 1]], ids=["two", "odd"])
@pytest.mark.grid(3)
def test_fused_labels_give_the_same_pairs(device, n, labels):
    from wmmd.kernel.gpu_labels import triton_pair_up

    generator = torch.Generator().manual_seed(n)
    draws = torch.randint(len(labels), (2, 1 + (n < 100), n), generator=generator)
    groups, strata = torch.tensor(labels)[draws.sort().values if n > 100 else draws].to(device)
    weights = torch.rand(groups.shape, generator=generator).sub(0.3).relu().to(device)
    strata = strata.roll(n // 3, 1)
    found, valid = triton_pair_up(groups, weights, strata)
    expected = pair_up(groups, weights.double(), strata)
    assert valid.all()
    torch.testing.assert_close(found[:2], expected[:2])
    for ours, theirs in zip(found[2:], expected[2:], strict=True):
        assert torch.equal(ours[..., None] == ours[:, None], theirs[..., None] == theirs[:, None])


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion would end the context")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [-1e-9, math.inf, math.nan])
@pytest.mark.grid(2)
def test_a_bad_weight_anywhere_is_refused(mmd2, bad):
    weights = torch.ones(2, 40)
    weights[1, 39] = bad
    with pytest.raises(ValueError, match="weights must be finite and not negative"):
        mmd2(torch.ones(2, 40, 1), torch.arange(40) % 2, weights, sigma=1, strata=range(40))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a card needs no model")
@pytest.mark.parametrize("d", [2, 128])
@pytest.mark.parametrize("scale", [0.3, 1, 100])
@pytest.mark.grid(1)
def test_accuracy_survives_truncating_tensor_cores(agrees, monkeypatch, d, scale):
    """The interpreter rounds. A tensor core cuts its sum towards zero after each 16 products."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def truncating(self, a, b, start, *options):
        total = start.data
        for k in range(0, a.data.shape[1], 16):
            exact = total + a.data[:, k : k + 16].astype(float) @ b.data[k : k + 16].astype(float)
            total = (exact.view(np.int64) & -(2**29)).view(float).astype(np.float32)
        return TensorHandle(total, start.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", truncating)
    x = torch.randn(200, d, generator=torch.Generator().manual_seed(0))
    agrees(x + 100, torch.arange(200) > 70, sigma=scale * math.sqrt(d))


@pytest.mark.parametrize("hip, capability", [("6.2", (9, 4)), (None, (7, 5))])
def test_rocm_and_old_cards_are_not_given_to_triton(monkeypatch, hip, capability):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert not op._triton_serves.__wrapped__(torch.device("cuda"))


def test_triton_is_tried_before_it_is_trusted(device, monkeypatch):
    from wmmd.kernel import gpu

    def no_compiler(*args, **options):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert op._triton_serves.__wrapped__(torch.device(device))
    monkeypatch.setattr(type(gpu._fused_pass), "run", no_compiler)
    with pytest.warns(UserWarning, match="torch back end.*C compiler"):
        assert not op._triton_serves.__wrapped__(torch.device(device))
