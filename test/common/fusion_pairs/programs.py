"""Makes the pair of a seed, and the text of a program that runs several pairs in one compiled function."""

import dataclasses
import itertools
import random

from .chains import FLOATS, Writer, shape_text
from .pool import KERNELS, MATRIX, Kernel

_MODES = ("plain",) * 8 + ("dynamic", "backward")
# All pairs of a dynamic program have the same sizes. Dynamo gives equal sizes one symbol, so others would recompile it.
_DYNAMIC_SIZES = ((5, 24), (7, 48))

_HEADER = """\
import torch
import torch.nn.functional as F
from fusion_pairs import kernels, launches

PAIRS = []
"""

_FUNCTION = """
class Launch_{seed}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, *others):
        ctx.save_for_backward(*others)
        return launch_{seed}(x, *others)

    @staticmethod
    def backward(ctx, gradient):
        return launch_{seed}(gradient.contiguous(), *ctx.saved_tensors){nones}
"""


@dataclasses.dataclass(frozen=True)
class Pair:
    seed: int
    kernel: Kernel
    text: str


def source_of(pairs):
    return _HEADER + "".join(pair.text for pair in pairs)


def batches(seeds, size):
    """The seeds of a batch have one mode, and no kernel twice, since the log names a launch only by its kernel."""
    for _, group in itertools.groupby(seeds, _round_of):
        while batch := list(itertools.islice(group, size)):
            yield batch


def kernel_of(seed):
    return KERNELS[seed % len(KERNELS)]


def _round_of(seed):
    return seed // len(KERNELS)


def generate(seed, device):
    return _PairWriter(seed, device).pair()


class _PairWriter(Writer):
    def __init__(self, seed, device):
        self.mode = _MODES[_round_of(seed) % len(_MODES)]
        super().__init__(random.Random(seed), device, self.mode == "backward")
        self.seed, self.kernel, self.results = seed, kernel_of(seed), []
        self.loaded = self.rng.choice(FLOATS)
        self.stored = self._stored_dtype()
        self.start = self._start()
        self.is_masked = self.start == "empty" and self.kernel.written is not None
        self.is_differentiable = (
            self.has_gradients
            and self.kernel.outputs == (MATRIX,)
            and self.stored == self.loaded
            and not self.is_masked
        )

    def _stored_dtype(self):
        if self.kernel.stores not in (None, "same"):
            return self.kernel.stores
        return "float32" if self.kernel.stores is None and self.chance(0.1) else self.loaded

    def _start(self):
        if self.kernel.reads_output or self.chance(0.65 if self.kernel.written else 0.1):
            return self.rng.choice(["zeros", "full"])
        return "empty"

    def pair(self):
        sides = self.rng.choice(["after"] * 5 + ["before"] * 3 + ["before and after"] * 2)
        operands = self._operands("before" in sides)
        self.lines.append(f"M, N = {operands[0]}.shape")
        outputs = [f"out{number}" for number in range(len(self.kernel.outputs))]
        call = f"Launch_{self.seed}.apply" if self.is_differentiable else f"launch_{self.seed}"
        self.lines += [f"x = {operands[0]}", f"{', '.join(outputs)} = {call}({', '.join(['x', *operands[1:]])})"]
        self.neighbors += zip(operands, self.kernel.inputs, strict=True)
        if self.stored in FLOATS and not self.is_masked:
            self.neighbors += zip(outputs, self.kernel.outputs, strict=True)
        for number, (output, shape) in enumerate(zip(outputs, self.kernel.outputs, strict=True)):
            if self.is_masked:
                self._masked_epilogue(output, shape)
            elif "after" in sides and (number == 0 or self.chance(0.6)):
                self._epilogue(output, shape)
            else:
                self.results.append(output)
        return Pair(self.seed, self.kernel, self._launch_text(outputs) + self._pair_text())

    def _length(self):
        return self.rng.choice([1, 1, 2, 2, 3, 4])

    def _operands(self, has_prologues):
        chosen, operands = self.rng.randrange(len(self.kernel.inputs)), []
        for number, shape in enumerate(self.kernel.inputs):
            requires_grad = self.is_differentiable and number == 0
            if has_prologues and (number == chosen or self.chance(0.3)):
                operands.append(self._prologue(shape, requires_grad))
            else:
                operands.append(self.new_input(shape, self.loaded, requires_grad=requires_grad))
        return operands

    def _prologue(self, shape, requires_grad):
        dtype = self.rng.choice(FLOATS * 3 + (() if requires_grad else ("int8", "float8_e4m3fn")))
        layout = self.rng.choice(["contiguous"] * 10 + ["transposed", "sliced"])
        value = self.new_input(shape, dtype, layout, requires_grad)
        if dtype not in FLOATS:
            value = self.assign(f"{value}.to(torch.{self.rng.choice(FLOATS)})")
        value = self.chain(value, shape, 0 if dtype != self.loaded and self.chance(0.2) else self._length())
        value = self.assign(f"{value}.to(torch.{self.loaded}).contiguous()")
        if self.chance(0.05):
            self.results.append(value)
        return value

    def _masked_epilogue(self, output, shape):
        """What the kernel has left of `empty` must not reach a result."""
        value = self.chain(output, shape, self.rng.choice([0, 0, 1]))
        value = self.assign(f"torch.where({self.kernel.written}, {value}, {self.rng.choice(['0.0', '1.5'])})")
        self.results.append(self.chain(value, shape, self._length() - 1))

    def _epilogue(self, output, shape):
        value = self._as_float(output)
        if not self.has_gradients and self.chance(0.06):
            self.in_place(value, shape)
        self._other_use(output, value)
        if len(shape) == 2 and self.chance(0.2):
            value, shape = self.view(value, shape)
        last = self.chain(value, shape, self._length())
        if self.chance(0.12):
            self.results.append(self.chain(self.rng.choice([value, last]), shape, 1))
        if not self.has_gradients and self.chance(0.06):
            target = self.new_input(shape, self.rng.choice(FLOATS))
            self.lines.append(f"{target}.{self.rng.choice(['copy_', 'add_'])}({last})")
        else:
            self.results.append(self.last_cast(last, shape) if self.chance(0.5) else last)

    def _as_float(self, output):
        if self.stored in FLOATS:
            return output
        if self.stored == "int32" and self.chance(0.5):
            output = self.assign(output + self.rng.choice([" * 3 - 1", " & 255", ".clamp(-99, 99)", ".to(torch.int8)"]))
        return self.assign(f"{output}.to(torch.{self.rng.choice(FLOATS)})")

    def _other_use(self, output, value):
        if self.chance(0.12):
            self.results.append(output)
        elif self.chance(0.08):
            self.results.append(self.assign(value + self.rng.choice([".sum(0)", ".amax(-1)", ".sum()"])))

    def _launch_text(self, outputs):
        inputs = ["x", "y"][: len(self.kernel.inputs)]
        fill = ", 2.0" if self.start == "full" else ""
        lines = ["M, N = x.shape"]
        for name, shape in zip(outputs, self.kernel.outputs, strict=True):
            lines.append(f"{name} = x.new_{self.start}({shape_text(shape)}{fill}, dtype=torch.{self.stored})")
        lines.append(f"launches.{self.kernel.launch}(kernels.{self.kernel.name}, {', '.join(inputs + outputs)})")
        text = _function(f"launch_{self.seed}", inputs, [*lines, f"return {', '.join(outputs)}"])
        nones = ", None" * (len(inputs) - 1)
        return text + (_FUNCTION.format(seed=self.seed, nones=nones) if self.is_differentiable else "")

    def _pair_text(self):
        sizes = _DYNAMIC_SIZES if self.mode == "dynamic" else [self.rng.choice(self.kernel.sizes)]
        return (
            _function(f"pair_{self.seed}", self.inputs, [*self.lines, f"return [{', '.join(self.results)}]"])
            + _function(f"inputs_{self.seed}", ["make", "M", "N"], [f"return [{', '.join(self.inputs.values())}]"])
            + f"\nPAIRS.append(({self.seed}, pair_{self.seed}, inputs_{self.seed}, {list(sizes)}))\n"
        )


def _function(name, parameters, lines):
    return f"\ndef {name}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)
