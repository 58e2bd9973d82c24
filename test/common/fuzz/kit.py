"""What the generated programs call.

Each kernel is one block that loads all before it stores, so operands may overlap without a race. Values are small
whole numbers, on which float32 is exact in any order.
"""

import functools

import torch
import triton
import triton.language as tl
from torch._higher_order_ops.map import map as map_op
from torch._higher_order_ops.scan import scan as scan_op
from torch.compiler import is_compiling
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import CheckpointPolicy

SIGN_BIT = -(2**31)

# A binary and an analysis for each class of each number would be most of the hunt's time.
NUMBERS = ["rows", "columns", "dst_down", "dst_across", "src_down", "src_across"]


@triton.jit(do_not_specialize=NUMBERS, do_not_specialize_on_alignment=["src"])
def combine_kernel(dst, src, rows, columns, dst_down, dst_across, src_down, src_across, OP: tl.constexpr):
    if src is None:  # `dst` is a table of both addresses
        src = tl.load(dst + 1)
        dst = tl.load(dst)
    row, column = tl.arange(0, 32)[:, None], tl.arange(0, 8)[None, :]
    inside = (row < rows) & (column < columns)
    places = dst.to(tl.pointer_type(tl.float32)) + row * dst_down + column * dst_across
    value = tl.load(src.to(tl.pointer_type(tl.float32)) + row * src_down + column * src_across, inside, 0)
    if OP == "scramble":
        value = ((value.to(tl.int32) * 3 + 1) % 7).to(tl.float32)
    elif OP == "update":
        value = ((value + tl.load(places, inside, 0) * 2 + 1).to(tl.int32) % 7).to(tl.float32)
    elif OP == "multiply":
        value *= tl.load(places, inside, 0)
    tl.debug_barrier()
    if OP == "accumulate":
        tl.atomic_add(places, value, inside, sem="relaxed")
    else:
        tl.store(places, value, inside)


@triton.jit
def note_kernel(table, dst, src):
    tl.store(table, dst.to(tl.int64))
    tl.store(table + 1, src.to(tl.int64))


def launch(op, dst, src):
    combine_kernel[(1,)](dst, src, *dst.shape, *dst.stride(), *src.stride(), op)


def launch_by_ops(op, dst, src):
    """What PyTorch alone makes of the same reads and writes."""
    dst, src = dst.detach(), src.detach()
    formulas = {"scramble": lambda: (src * 3 + 1) % 7, "update": lambda: (src + dst * 2 + 1) % 7}
    formulas |= {"multiply": lambda: src * dst, "accumulate": lambda: src + dst, "copy": src.clone}
    dst.copy_(formulas[op]())


def after_a_break(value):
    torch._dynamo.graph_break()
    return value


def launch_new(op, src):
    out = src.new_zeros(src.shape) if op == "accumulate" else src.new_empty(src.shape)
    launch(op, out, src)
    return out


def host_table(dst, src):
    return torch.tensor([dst.data_ptr(), src.data_ptr()], device=dst.device), layout_of(dst, src)


def launch_table(dst, src):
    table = dst.new_empty(2, dtype=torch.int64)
    note_kernel[(1,)](table, dst, src)
    return table, layout_of(dst, src)


def layout_of(dst, src):
    return *dst.shape, *dst.stride(), *src.stride()


def launch_through(table):
    combine_kernel[(1,)](table[0], None, *table[1], "update")


def product(a, b):
    out = launch_new("copy", a)
    launch("multiply", out, b)
    return out


# The gradients need not be those of the forward: eager is the only reference.


class LaunchProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return product(a, b)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return product(grad, b), product(grad, a)


class LaunchSavingResult(torch.autograd.Function):
    """Its backward adds into zeros."""

    @staticmethod
    def forward(ctx, a):
        out = launch_new("scramble", a)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, grad):
        return launch_new("accumulate", grad * ctx.saved_tensors[0])


class LaunchInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        launch("scramble", a, a)
        ctx.mark_dirty(a)
        return a

    @staticmethod
    def backward(ctx, grad):
        return launch_new("copy", grad) * 3


class LaunchReusingSaved(torch.autograd.Function):
    """Its backward makes the gradient in the memory that it saved, so a second backward gives another."""

    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(launch_new("scramble", a))
        return a * 2

    @staticmethod
    def backward(ctx, grad):
        (saved,) = ctx.saved_tensors
        launch("multiply", saved, grad)
        return saved


class LaunchSpendingResult(torch.autograd.Function):
    """Its backward writes the tensor that the forward returned."""

    @staticmethod
    def forward(ctx, a):
        out = launch_new("scramble", a)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, grad):
        (out,) = ctx.saved_tensors
        launch("update", out, grad)
        return grad * out


class LaunchKeepingTally(torch.autograd.Function):
    """Its backward writes a tensor that the forward was given."""

    @staticmethod
    def forward(ctx, a, tally):
        ctx.save_for_backward(tally)
        return a + tally

    @staticmethod
    def backward(ctx, grad):
        launch("update", ctx.saved_tensors[0], grad)
        return grad * 2, None


@torch.library.custom_op("hunt::update_both", mutates_args=["first", "second"])
def update_both(first: torch.Tensor, second: torch.Tensor) -> None:
    """An ordinary op whose result depends on how its operands overlap."""
    first.add_(1)
    second.mul_(2)


def dense(value):
    """A new tensor with the strides that all branches and all turns of a loop must agree on."""
    return (value + 1).contiguous()


def two_rows(like):
    return torch.arange(2, device=like.device) * 2


# In eager these are plain Python: PyTorch's own would compile their bodies.


def cond(flag, then, otherwise, operand):
    if is_compiling():
        return torch.cond(flag, then, otherwise, (operand,))
    return (then if flag else otherwise)(operand)


def while_loop(turns, body, carry):
    if is_compiling():
        start = torch.zeros_like(turns)
        last = torch.while_loop(lambda i, _: i < turns, lambda i, value: (i + 1, body(value)), (start, carry))[1]
        return last.clone()  # in training it has an unbacked offset, which Dynamo cannot pass to a Function
    for _ in range(turns):
        carry = body(carry)
    return carry


def scan(body, carry, items):
    def step(carry, item):
        result = body(carry, item)
        return result, result * 2

    if is_compiling():
        carry, results = scan_op(step, carry, items)
        return carry + results.sum(0)
    total = 0
    for index in range(len(items)):
        carry, result = step(carry, items[index])
        total = total + result
    return carry + total


def map_sum(body, items):
    if is_compiling():
        return map_op(body, items).sum(0)
    return torch.stack([body(items[index]) for index in range(len(items))]).sum(0)


def _contexts(choose):
    return functools.partial(checkpointing.create_selective_checkpoint_contexts, lambda _, op, *a, **k: choose(op))


POLICIES = {
    "save": _contexts(lambda op: CheckpointPolicy.MUST_SAVE),
    "recompute": _contexts(lambda op: CheckpointPolicy.PREFER_RECOMPUTE),
    "save products": _contexts(
        lambda op: CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mul.Tensor else CheckpointPolicy.MUST_RECOMPUTE
    ),
}


def checkpoint(policy, body, operand):
    if not is_compiling():
        return body(operand)
    if policy == "full":
        return checkpointing.checkpoint(body, operand, use_reentrant=False)
    return checkpointing.checkpoint(body, operand, use_reentrant=False, context_fn=POLICIES[policy])
