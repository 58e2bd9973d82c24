"""Random tensors for the programs. The same seed gives the same bits, on any device."""

import math

import torch

_SHARE_OF_SPECIALS = 0.05


class Maker:
    def __init__(self, seed, device):
        self.generator, self.device = torch.Generator().manual_seed(seed), device

    def __call__(self, shape, dtype, layout="contiguous", requires_grad=False):
        if layout == "transposed":
            return self(shape[::-1], dtype).permute(*reversed(range(len(shape)))).requires_grad_(requires_grad)
        if layout == "sliced":  # with gaps, and off any alignment
            return self((*shape[:-1], shape[-1] + 3), dtype)[..., 1:-2].requires_grad_(requires_grad)
        return self._values(shape, dtype).to(dtype).to(self.device).requires_grad_(requires_grad)

    def _values(self, shape, dtype):
        if not dtype.is_floating_point:
            return torch.randint(*((0, 2) if dtype == torch.bool else (-100, 100)), shape, generator=self.generator)
        values = torch.randn(shape, generator=self.generator) * 2
        if self._uniform(()) < 0.4:
            return values
        limits = torch.finfo(dtype)
        specials = [0.0, -0.0, limits.tiny / 4, -limits.tiny / 2, limits.tiny, 1.0, 460.0, -7e4]
        if self._uniform(()) < 0.5:  # not always, since one of these spoils a whole sum
            specials += [math.inf, -math.inf, math.nan, math.nan, limits.max, limits.min]
        chosen = torch.tensor(specials)[torch.randint(len(specials), shape, generator=self.generator)]
        return torch.where(self._uniform(shape) < _SHARE_OF_SPECIALS, chosen, values)

    def _uniform(self, shape):
        return torch.rand(shape, generator=self.generator)
