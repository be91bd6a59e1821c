"""Under torch.func and forward mode, a derivative is right or is refused."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

GENERATOR = torch.Generator().manual_seed(0)
X, STEP = torch.randn(2, 3, 12, 4, generator=GENERATOR)
WEIGHTS = torch.rand(3, 12, generator=GENERATOR) + 0.5
GROUPS = torch.stack([torch.arange(12) % k for k in (2, 3, 4)])
OPTIONS = [{"sigma": 2.0}, {"sigma": "median", "unbiased": True, "strata": torch.arange(12) // 6}]


def gradients(f, *inputs):
    leaves = [t.clone().requires_grad_() for t in inputs]
    return torch.autograd.grad(f(*leaves), leaves)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.grid(3)
def test_first_derivatives_agree(mmd2, options):
    def f(x, w):
        return mmd2(x, GROUPS[0], w, **options)

    at, steps = (X[0], WEIGHTS[0]), (STEP[0], WEIGHTS[1])
    expected = gradients(f, *at)
    slopes = [(gradient * step).sum() for gradient, step in zip(expected, steps, strict=True)]
    torch.testing.assert_close(func.grad(f, (0, 1))(*at), expected)
    torch.testing.assert_close(func.jacrev(f, (0, 1))(*at), expected)
    torch.testing.assert_close(func.jacfwd(f, (0, 1))(*at), expected)
    torch.testing.assert_close(func.jvp(f, at, steps)[1], sum(slopes))
    with torch.no_grad(), forward_ad.dual_level():
        value = f(forward_ad.make_dual(at[0], steps[0]), at[1])
        torch.testing.assert_close(forward_ad.unpack_dual(value).tangent, slopes[0])


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)])
@pytest.mark.grid(4)
def test_vmap_over_any_argument(mmd2, options, axes):
    def f(x, groups, weights):
        return mmd2(x, groups, weights, **options)

    given = [t if axis == 0 else t[0] for t, axis in zip((X, GROUPS, WEIGHTS), axes, strict=True)]
    x = given[0].expand(X.shape).clone().requires_grad_()
    values = f(x, *given[1:])
    expected = torch.autograd.grad(values.sum(), x)[0], values
    torch.testing.assert_close(torch.vmap(func.grad_and_value(f), axes)(*given), expected)


def test_backward_through_vmap(mmd2):
    def f(x):
        return mmd2(x, GROUPS[0], sigma=2)

    mapped = gradients(lambda x: torch.vmap(f, 2)(x.movedim(0, 2)).sum(), X)
    torch.testing.assert_close(mapped, gradients(lambda x: f(x).sum(), X))


@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("inner", [func.jacrev, func.jacfwd])
def test_second_derivatives_are_refused(mmd2, outer, inner):
    with pytest.raises(NotImplementedError, match="no second derivative"):
        outer(inner(lambda x: mmd2(x, GROUPS[0], sigma=2)))(X[0])


@pytest.mark.grid(1)
def test_compiled_jvp_is_right(mmd2):
    torch.compiler.reset()

    def slope(x):
        return func.jvp(lambda x: mmd2(x, GROUPS[0], sigma=2), (x,), (STEP[0],))[1]

    torch.testing.assert_close(torch.compile(slope, backend="aot_eager")(X[0]), slope(X[0]))


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_vmap_still_checks_the_weights(mmd2):
    with pytest.raises(ValueError, match="not negative"):
        torch.vmap(lambda w: mmd2(X[0], GROUPS[0], w, sigma=2))(WEIGHTS - 0.6)
