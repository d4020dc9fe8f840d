"""Element-by-element comparison with a float64 result, and awkward layouts for inputs."""

import torch

# Of each element, and of the largest elements near it in size.
TOLERANCE = {torch.bfloat16: 2**-6, torch.float16: 2**-8, torch.float32: 2e-5, torch.float64: 1e-11}
TOLERANCE[torch.float8_e4m3fn] = 2**-4  # for sums of terms that are rounded to it


def assert_close(got, expected, dtype=None, name="result", floor=0.0):
    """Each element is within rounding of its own size plus the typical size of a nonzero one.

    `floor` is the least typical size, for results that are sums of far larger terms.
    """
    tolerance = TOLERANCE[dtype or got.dtype]
    got, expected = got.detach().double().cpu(), expected.detach().double().cpu()
    nonzero = expected[(expected != 0) & expected.isfinite()]
    typical = max(float(nonzero.square().mean().sqrt()) if len(nonzero) else 0.0, floor, 1e-30)
    torch.testing.assert_close(
        got,
        expected,
        rtol=tolerance,
        atol=2 * tolerance * typical,
        equal_nan=True,
        msg=lambda message: f"{name}: {message}",
    )
    if len(nonzero):
        is_finite = expected.isfinite()
        _assert_unbiased(got[is_finite], expected[is_finite], tolerance, typical, name)


def _assert_unbiased(got, expected, tolerance, typical, name):
    """Rounding errors have either sign, so over many elements they must mostly cancel."""
    along = (got - expected) / typical * (expected / typical)
    by_chance = 4 * along.square().sum().sqrt()
    allowed = (
        tolerance / 2 * (expected / typical).square().sum().sqrt() * expected.count_nonzero() ** 0.5
    )
    assert along.sum().abs() <= allowed + by_chance, f"{name}: it is too small or large throughout"


def assert_same_bits(got, expected):
    assert got.shape == expected.shape and got.dtype == expected.dtype
    got, expected = (
        t.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        for t in (got, expected)
    )
    assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8))


def relative_error(got, expected):
    got, expected = got.detach().double().cpu(), expected.detach().double().cpu()
    return float((got - expected).norm() / expected.norm())


LAYOUTS = ["contiguous", "offset", "permuted", "spaced"]


def relayout(x, layout, bad_integer=2**30):
    """The same values as a view into a larger buffer of NaN, or of indices far out of range."""
    if layout == "contiguous" or x.dim() == 0:
        return x
    filler = float("nan") if x.is_floating_point() else bad_integer
    if x.dtype == torch.float8_e4m3fn:
        return relayout(x.view(torch.int8), layout, 0x7F).view(x.dtype)
    if layout == "offset":  # misaligned, with gaps between rows
        view = x.new_full((*x.shape[:-1], x.shape[-1] + 3), filler)[..., 1:-2]
    elif layout == "permuted":  # the leading dimensions in reverse
        order = [*reversed(range(x.dim() - 1)), x.dim() - 1]
        view = x.new_full([x.shape[d] for d in order], filler).permute(order)
    else:  # no unit stride
        view = x.new_full((*x.shape, 2), filler)[..., 0]
    return view.copy_(x)
