"""Writes random chains of pointwise ops as lines of Python. Between two steps a value is a float of 16 or 32 bits."""

import string

FLOATS = ("float32", "float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2")
_NUMBERS = ("0.3", "-1.7", "2", "0.0", "1e-3", "3.0", "0.1", "100.5", "-1")

# `v` is the value, `t` a tensor, `n` a number, `o` either, `b` a tensor of bools, and `f` and `e` are dtypes.
_WHOLE = "torch.where({v}.abs() < 100, {v}, 7.0)"  # a cast to an integer is undefined out of its range
_EXACT = (
    *("{v} + {o}", "{v} * {o}") * 4,
    *("{v} - {o}", "{o} - {v}", "{v} / {o}", "{t} / {v}", "{v} * {o} + {o}", "{v} * {v}", "{v}.to({f})", "{v}.to({f})"),
    *("-{v}", "{v}.abs()", "{v}.relu()", "{v}.abs().sqrt()", "{v}.sqrt()", "torch.add({v}, {t}, alpha=0.7)"),
    *("torch.maximum({v}, {t})", "torch.minimum({t}, {v})", "{v}.clamp(-1.5, 2.25)", "{v}.clamp(min={n})"),
    *("torch.where({v} > {o}, {v}, {o})", "torch.where({b}, {v}, {o})", "{v}.masked_fill({b}, {n})"),
    *("{v} * ({v} <= {o})", "{v}.nan_to_num(0.5)", "F.leaky_relu({v}, 0.1)", "{v}.to({e}).to({f})"),
    _WHOLE + ".to(torch.int32).to({f})",
)
_INEXACT = (
    *("{v}.exp()", "{v}.tanh()", "{v}.erf()", "{v}.sigmoid()", "F.gelu({v})", "F.gelu({v}, approximate='tanh')"),
    *("F.silu({v})", "{v}.abs().rsqrt()", "{v}.abs().log()", "{v}.sin()", "F.softplus({v})", "{v}.abs() ** 1.5"),
)
_LAST_CASTS = (
    *("{v}.to({f})",) * 5,
    *("{v}.to({e})", "{v}.clamp(-448, 448).to({e})", "{v} > {o}", "{v} != {v}", "{v}.double()"),
    *(_WHOLE + ".to(torch.int8)", _WHOLE + ".to(torch.int64) * 3"),
)
_IN_PLACE = ("{v}.mul_({o})", "{v}.add_({o})", "{v}.relu_()", "{v}.clamp_(-2, 2)")


class Writer:
    """Collects the lines of one pair's function, and the inputs that they name."""

    def __init__(self, rng, device, has_gradients):
        self.rng, self.has_gradients, self.lines, self.inputs = rng, has_gradients, [], {}
        self.share_of_inexact = 0.25 if device == "cuda" else 0.02  # they are not fused on a CPU
        self.neighbors = []  # the kernel's own tensors and their shapes, which may be second operands too

    def chance(self, probability):
        return self.rng.random() < probability

    def new_input(self, shape, dtype, layout="contiguous", requires_grad=False):
        name = f"t{len(self.inputs)}"
        extras = [f"layout={layout!r}"] * (layout != "contiguous") + ["requires_grad=True"] * requires_grad
        self.inputs[name] = f"make({', '.join([shape_text(shape), f'torch.{dtype}', *extras])})"
        return name

    def assign(self, expression):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def chain(self, value, shape, length):
        for _ in range(length):
            steps = _INEXACT if self.chance(self.share_of_inexact) else _EXACT
            value = self.assign(self._step(steps, value, shape))
        return value

    def last_cast(self, value, shape):
        return self.assign(self._step(_LAST_CASTS, value, shape))

    def in_place(self, value, shape):
        self.lines.append(self._step(_IN_PLACE, value, shape))

    def view(self, value, shape):
        """Returns a view of a contiguous matrix, and its shape."""
        rows, columns = shape
        views = [
            *[(".t()", (columns, rows)), (".view(-1)", (f"{rows} * {columns}",))] * 2,
            (f".view({columns}, {rows})", (columns, rows)),
            ("[:, None]", (rows, "1", columns)),
            ("[1:]", (f"{rows} - 1", columns)),
            ("[:, :-1]", (rows, f"{columns} - 1")),
            (".flip(1)", shape),
            (f".expand(2, {rows}, {columns})", ("2", *shape)),
        ]
        text, new_shape = self.rng.choice(views)
        return self.assign(value + text), new_shape

    def _step(self, templates, value, shape):
        template = self.rng.choice([each for each in templates if not (self.has_gradients and "{e}" in each)])
        parts = string.Formatter().parse(template)
        return "".join(text + (self._field(field, value, shape) if field else "") for text, field, _, _ in parts)

    def _field(self, field, value, shape):
        if field == "v":
            return value
        if field in "fe":
            return f"torch.{self.rng.choice(FLOATS if field == 'f' else FP8)}"
        if field == "n" or (field == "o" and self.chance(0.3)):
            return self.rng.choice(_NUMBERS)
        nearby = [name for name, its_shape in self.neighbors if its_shape == shape]
        if field != "b" and nearby and self.chance(0.12):
            return self.rng.choice(nearby)
        return self._operand(shape, "bool" if field == "b" else self.rng.choice(FLOATS))

    def _operand(self, shape, dtype):
        row, column = shape[-1:], (*shape[:-1], "1")
        its_shape = self.rng.choice([(), ("1",), row, row, column, column, shape, shape, shape])
        layouts = ["contiguous"] * 3 + ["transposed", "sliced"] * (its_shape == shape)
        return self.new_input(its_shape, dtype, self.rng.choice(layouts))


def shape_text(shape):
    return f"({', '.join(shape)}{',' * (len(shape) == 1)})"
