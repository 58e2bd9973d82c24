"""The ways to launch a kernel of kernels.py. Each takes the kernel's tensors, of which the first is an M x N input."""

from triton.tools.tensor_descriptor import TensorDescriptor


def flat(kernel, x, *others):
    kernel[((x.numel() + 127) // 128,)](x, *others, x.numel(), 128, num_warps=1)


def tuned_flat(kernel, x, *others):
    kernel[lambda meta: ((x.numel() + meta["BLOCK"] - 1) // meta["BLOCK"],)](x, *others, x.numel())


def by_rows(kernel, x, *others):
    """A thread holds 16 elements, so a narrower dtype could change the order of a sum."""
    kernel[(x.shape[0],)](x, *others, x.shape[1], 512, num_warps=1)


def tiled(kernel, x, *others):
    kernel[_tiles(x, 4, 32)](x, *others, *x.shape, 4, 32, num_warps=1)


def matmul(kernel, x, *others):
    kernel[_tiles(x, 16, 32)](x, *others, *x.shape, 16, 32, num_warps=1)


def described(kernel, x, out):
    kernel[_tiles(x, 4, 32)](_describe(x, 4, 32), _describe(out, 4, 32), num_warps=1)


def described_with_nan(kernel, x, out):
    padded = TensorDescriptor.from_tensor(x, [4, 32], padding="nan")
    kernel[_tiles(x, 4, 32)](padded, _describe(out, 4, 32), num_warps=1)


def tuned_described(kernel, x, out):
    kernel[lambda meta: _tiles(x, meta["BM"], 16)](_describe(x, 8, 16), _describe(out, 8, 16))


def described_matmul(kernel, x, w, out):
    """64 rows and four warps, which is the least for Hopper's warpgroup instructions."""
    kernel[_tiles(x, 64, 32)](_describe(x, 64, 16), _describe(w, 16, 32), _describe(out, 64, 16), x.shape[1])


def _tiles(x, rows, columns):
    return (x.shape[0] + rows - 1) // rows, (x.shape[1] + columns - 1) // columns


def _describe(tensor, *block):
    return TensorDescriptor.from_tensor(tensor, list(block))
