"""What a program must know of each kernel. Few sizes and dtypes keep the binaries and analyses few."""

import dataclasses

import triton

MATRIX, SQUARE, ROW, COLUMN = ("M", "N"), ("N", "N"), ("N",), ("M",)

# Rows of 24 and 40 are legal for TMA in 16 bits, and not in 8. A square hides a mix-up of rows and columns from checks.
ALIGNED = ((5, 24), (3, 40), (8, 8), (6, 32), (4, 48), (9, 16))
ANY = (*ALIGNED, (7, 19))
WIDE = ((3, 512), (2, 496), (3, 496), (3, 301), (5, 24))
DEEP = ((20, 24), (17, 32), (5, 40), (32, 32))


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    launch: str
    inputs: tuple = (MATRIX,)
    outputs: tuple = (MATRIX,)
    sizes: tuple = ANY
    stores: str | None = None  # the outputs' dtype, if it is not free
    written: str | None = None  # if not all is written: the mask of what is
    reads_output: bool = False
    can_fuse: bool = True


_TWO = (MATRIX, MATRIX)

KERNELS = [
    Kernel("plain_product", "flat", _TWO),
    Kernel("row_norm", "by_rows", (MATRIX, ROW), sizes=WIDE),
    Kernel("skips_columns", "by_rows", written="torch.arange(N, device=x.device) < N - 3"),
    Kernel("host_descriptors", "described", sizes=ALIGNED),
    Kernel("multiply_add", "flat", _TWO),
    Kernel("row_total", "by_rows", outputs=(COLUMN,), sizes=WIDE),
    Kernel("pointer_matmul", "matmul", (MATRIX, SQUARE), sizes=DEEP),
    Kernel("atomic_adds", "flat", stores="float32", reads_output=True, can_fuse=False),
    Kernel("shared_helper", "flat", _TWO, _TWO),
    Kernel("row_softmax", "by_rows", outputs=(MATRIX, COLUMN), sizes=WIDE),
    Kernel("returns_early", "by_rows", written="torch.arange(M, device=x.device)[:, None] != 1"),
    Kernel("device_descriptors", "tiled", sizes=ALIGNED),
    Kernel("asks_for_dtypes", "flat"),
    Kernel("moving_pointers", "by_rows"),
    Kernel("tuned_product", "tuned_flat", _TWO),
    Kernel("compares_types", "flat"),
    Kernel("branching", "flat", _TWO),
    Kernel("row_scan", "by_rows", sizes=WIDE),
    Kernel("tile_centered", "tiled"),
    Kernel("descriptor_matmul", "described_matmul", (MATRIX, SQUARE), sizes=(*DEEP, (70, 48))),
    Kernel("stores_twice", "flat"),
    Kernel("reads_its_output", "flat", reads_output=True, can_fuse=False),
    Kernel("tile_transposed", "tiled", outputs=(("N", "M"),)),
    Kernel("nan_padded", "described_with_nan", sizes=ALIGNED),
    Kernel("plain_sum", "flat", _TWO),
    Kernel("to_integers", "flat", stores="int32"),
    Kernel("single_dot", "matmul", (MATRIX, SQUARE), sizes=DEEP),
    Kernel("mirrored", "flat"),
    Kernel("tuned_descriptors", "tuned_described", sizes=ALIGNED),
    Kernel("casts_its_pointers", "flat", stores="same", can_fuse=False),
    Kernel("to_fp8", "flat", stores="float8_e4m3fn"),
]
if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9):
    KERNELS.append(Kernel("block_pointers", "tiled"))
