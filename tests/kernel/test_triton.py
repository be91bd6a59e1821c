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
    from wmmd.kernel.gpu_inputs import triton_pair_up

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


def cut(values, exponent, bits):
    """`values` cut towards zero, `bits` places below the power of two `exponent`."""
    return np.ldexp(np.trunc(np.ldexp(values, bits - exponent)), exponent - bits)


def exponents(values):
    return np.where(values == 0, -200, np.frexp(values)[1] - 1)


# Products in a block, and the bits kept beyond float32's, from Khattak and Mikaitis' models.
CARDS = {"A100": (8, 1), "H100": (16, 2)}


@pytest.fixture(params=CARDS)
def tensor_cores(request, monkeypatch):
    """The interpreter rounds. A card aligns a block's terms, cuts each, and then cuts their sum."""
    if torch.cuda.is_available():
        pytest.skip("a card needs no model")
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    block, extra = CARDS[request.param]

    def dot(self, a, b, start, *options):
        total = start.data.astype(float)
        for k in range(0, a.data.shape[1], block):
            left, right = a.data[:, k : k + block, None], b.data[None, k : k + block]
            largest = np.maximum((exponents(left) + exponents(right)).max(1), exponents(total))
            terms = np.concatenate([left.astype(float) * right, total[:, None]], 1)
            total = cut(terms, largest[:, None], 23 + extra).sum(1)
            total = cut(total, exponents(total), 23)
        return TensorHandle(total.astype(np.float32), start.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


@pytest.mark.parametrize("d", [2, 128])
@pytest.mark.parametrize("scale", [0.3, 1, 100])
@pytest.mark.grid(1)
def test_accuracy_survives_truncating_tensor_cores(agrees, tensor_cores, d, scale):
    x = torch.randn(200, d, generator=torch.Generator().manual_seed(0))
    agrees(x + 100, torch.arange(200) > 70, sigma=scale * math.sqrt(d))


def with_far_cluster(d, distance, width):
    """Rows at σ = 1. The last of them lie far off, but not so far that their pairs are mended."""
    generator = torch.Generator().manual_seed(0)
    x = width * torch.randn(128, d, generator=generator) / math.sqrt(d)
    sampled = torch.arange(24) * 128 // 24  # the kernel finds its centre from these
    far = ~torch.isin(torch.arange(128), sampled)
    return x + far[:, None] * distance / math.sqrt(d), torch.arange(128) % 2


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("distance, width", [(3.8, 0.6), (4.5, 2.2)])
@pytest.mark.grid(4)
def test_a_far_cluster_survives_them_too(agrees, tensor_cores, d, distance, width):
    agrees(*with_far_cluster(d, distance, width), sigma=1)


@pytest.mark.parametrize("hip, capability", [("6.2", (9, 4)), (None, (7, 5))])
def test_rocm_and_old_cards_are_not_given_to_triton(monkeypatch, hip, capability):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert not op._triton_serves.__wrapped__(torch.device("cuda"))


def penalty(x):
    return wmmd.mmd2(x, torch.arange(len(x)) % 2, sigma=2, backend="triton")


@pytest.mark.parametrize("under", ["autograd", "torch.func"])
@pytest.mark.parametrize("kernel", ["_share_out", "_fused_pass"])
def test_a_refused_launch_falls_back_with_one_warning(device, monkeypatch, under, kernel):
    from wmmd.kernel import gpu

    def gradient(x):
        if under == "torch.func":
            return torch.func.grad(penalty)(x)
        return torch.autograd.grad(penalty(x.requires_grad_()), x)[0]

    kind, started = type(gpu._fused_pass), []
    run = kind.run

    def refusing(launched, *args, **options):
        started.append(launched.fn.__name__)
        if refuses and started[-1] in (kernel, "_fused_pass"):
            raise triton.OutOfResources(235_700, 232_448, "shared memory")
        run(launched, *args, **options)

    monkeypatch.setattr(kind, "run", refusing)
    monkeypatch.setattr(op, "_refused", set())
    x = torch.randn(20, 5, generator=torch.Generator().manual_seed(0)).to(device)
    refuses = False
    expected = gradient(x.clone())
    assert "_fused_pass" in started and not op._refused

    refuses = True
    with pytest.warns(UserWarning, match="torch back end.*shared memory") as said:
        found = [gradient(rows.clone()) for rows in (x, x, x[:, :4])]
    assert len(said) == 1
    torch.testing.assert_close(found[:2], [expected] * 2)

    refuses = False
    started.clear()
    gradient(x.clone())
    assert not started
    gradient(x[:, :3].clone())
    assert "_fused_pass" in started


def test_a_full_card_is_no_refusal(device, monkeypatch):
    from wmmd.kernel import gpu

    def full(*args, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(gpu, "launch_pass", full)
    with pytest.raises(torch.OutOfMemoryError):
        penalty(torch.ones(4, 2, device=device))
    assert not op._refused
