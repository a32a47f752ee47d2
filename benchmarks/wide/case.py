"""What the wide benchmark knows of a kernel."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import rocroller as rr

normal, uniform = torch.randn, torch.rand
_ERRORS = {torch.float32: 1e-4, torch.float16: 2e-3}  # as shares of the largest exact value


def half(*shape):
    return normal(shape, dtype=torch.float16)


def integers(stop, *shape):
    return torch.randint(stop, shape)


def distinct(*shape):
    """Rows without ties, which torch may order in any way."""
    return uniform(shape).argsort(-1).float() * (8 / shape[-1])


class Case(NamedTuple):
    ours: Callable
    theirs: Callable
    make: Callable[..., tuple]  # the arguments, from sizes
    tiny: tuple[int, ...]  # ragged, and quick on the emulator
    small: tuple[int, ...]  # a few microseconds
    large: tuple[int, ...]  # beyond the caches, or hundreds of microseconds
    searches: bool = False  # its floats decide addresses

    @property
    def name(self):
        return self.ours.__name__

    def arguments(self, size, device):
        torch.manual_seed(0)
        with torch.device(device):
            return self.make(*getattr(self, size))

    def specs(self, size):
        args = self.arguments(size, "meta")
        return [rr.spec(tuple(x.shape), getattr(rr, str(x.dtype).removeprefix("torch."))) for x in args]

    def for_model(self, size):
        """Specs, but arrays where the values decide addresses."""
        specs = self.specs(size)
        wanted = [self.searches or spec.dtype.kind == "i" for spec in specs]
        if not any(wanted):
            return specs
        args = self.arguments(size, "cpu")
        return [x.numpy() if is_wanted else spec for x, spec, is_wanted in zip(args, specs, wanted, strict=True)]

    def check(self, kernel, args):
        """Results and arguments must end as torch leaves them in float64."""
        wide = [x.double() if x.is_floating_point() else x.clone() for x in args]
        results = [x if isinstance(x, tuple) else (x,) for x in (kernel(*args), self.theirs(*wide))]
        for ours, exact in zip((*results[0], *args), (*results[1], *wide), strict=True):
            if ours is not None:
                tolerance = _ERRORS.get(ours.dtype, 0) * exact.abs().max().item()
                torch.testing.assert_close(ours.to(exact.dtype), exact, rtol=0, atol=tolerance)
