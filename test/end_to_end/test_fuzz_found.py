"""Programs that fuzzing has found to be wrong, shrunk."""

import pytest
from fuzz import running

pytestmark = pytest.mark.usefixtures("plugin")


PROGRAMS = {
    "a loop's operand is written after a break": """
def program(self, x, a, b, bits, pool, turns):
    def body(carry):
        return dense(carry + LaunchProduct.apply(carry + 1, a + 1))
    result = while_loop(turns, body, dense(x))
    torch._dynamo.graph_break()
    launch("update", a[::2], x[::2])
    return result,
""",
    "a region's operand is written after a break": """
@torch.compiler.nested_compile_region
def region(x, a):
    return dense(map_sum(lambda row: LaunchProduct.apply(row + 1, a + 1), torch.stack([x, x])) + x * (a + 1))

def program(self, x, a, b, bits, pool, turns):
    result = region(x, a)
    torch._dynamo.graph_break()
    launch("scramble", a, b)
    return result,
""",
    "a loop's operand is written by the first backward": """
def program(self, x, a, b, bits, pool, turns):
    spent = LaunchSpendingResult.apply(x)
    return while_loop(turns, lambda carry: dense(carry * (spent + 1)), dense(x)) * 2, spent
""",
    "a region that is recomputed saves its operand": """
@torch.compiler.nested_compile_region
def region(first, second):
    product = LaunchProduct.apply(first + 1, first + 1)
    return dense(first + second + product)

def program(self, x, a, b, bits, pool, turns):
    weight = self.weight[: x.shape[0]]
    first = LaunchProduct.apply(x, x + 1)
    result = region(first, first * weight)
    def body(row):
        scrambled = LaunchSavingResult.apply(result)
        return dense(row + scrambled)
    return map_sum(body, torch.stack([result, a])), weight * 2
""",
    "the backward of an earlier graph writes a loop's operand": """
def program(self, x, a, b, bits, pool, turns):
    spent = LaunchSpendingResult.apply(x)
    torch._dynamo.graph_break()
    return map_sum(lambda row: dense(row * (spent + 1)), torch.stack([x, x])) + spent,
""",
    "a Function is given what a while_loop carries": """
def program(self, x, a, b, bits, pool, turns):
    return while_loop(turns, lambda carry: dense(x + LaunchSavingResult.apply(carry)), dense(a)),
""",
    "a Function is given what a scan carries": """
def program(self, x, a, b, bits, pool, turns):
    return scan(lambda carry, row: dense(row * 2 + LaunchSavingResult.apply(carry)), dense(a), torch.stack([x, x])),
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, device, functional_backend):
    budget = 0.0 if "recomputed" in name else 1.0
    settings = f"Settings('compile', (Call(3, 'separate', 'whole', 0, 2),), 2, dynamic=False, memory_budget={budget})"
    outcome = running.judge(f"{PROGRAMS[name]}\nSETTINGS = {settings}\n", functional_backend, device)
    assert outcome.kind == "ok", outcome.detail


def test_a_stride_that_an_op_fixes_is_passed_to_a_launch(device):
    source = """
def program(self, x, a, b, bits, pool, turns):
    a.index_put_((two_rows(a),), a[:2] + 1, accumulate=True)
    launch("update", x, a)
    return x * 2,

SETTINGS = Settings("compile", (Call(5, "interleaved", "whole", 0, 1), Call(5, "separate", "whole", 0, 1)))
"""
    assert running.judge(source, "aot_eager", device).kind == "ok"


FOUND_UNDER_INDUCTOR = {
    "a loop in the backward overwrites an input": """
def program(self, x, a, b, bits, pool, turns):
    n, floats = x.shape[0], bits.view(torch.float32)
    def body(row):
        return dense(row + LaunchProduct.apply(row + 1, floats + 1) + (floats + 1))
    first = map_sum(body, torch.stack([self.weight[:n], self.keys[:n]]))
    second = map_sum(lambda row: dense(row + (first + 1)), pool.view(3, n, 4))
    return a * LaunchSavingResult.apply(second), floats * 2
""",
    "a fused loop reads a launch's result before the launch": """
def program(self, x, a, b, bits, pool, turns):
    weight = self.weight[: x.shape[0]]
    def inner(value):
        return dense(value + LaunchProduct.apply(weight, weight + 1)).repeat(1, 2)[:, 2:6]
    def outer(value):
        return dense(value + checkpoint("recompute", inner, LaunchSavingResult.apply(weight) + 1))
    return (checkpoint("full", outer, weight) + 1) * 2,
""",
    "a region without a launch in a region with one": """
@torch.compiler.nested_compile_region
def inner(first, second):
    return dense(first + second + (second + 1))

@torch.compiler.nested_compile_region
def outer(first, second):
    return dense(first + second + inner(inner(LaunchSavingResult.apply(first), second), second))

def program(self, x, a, b, bits, pool, turns):
    return outer(outer(x, pool[5:11]), pool[5:11]) * 2,
""",
}


@pytest.mark.once
@pytest.mark.parametrize("name", FOUND_UNDER_INDUCTOR)
@pytest.mark.long
def test_program_under_inductor(name, device):
    settings = "Settings('compile', (Call(6, 'separate', 'whole', 0, 1),), 1, dynamic=False)"
    outcome = running.judge(f"{FOUND_UNDER_INDUCTOR[name]}\nSETTINGS = {settings}\n", "inductor", device)
    assert outcome.kind == "ok", outcome.detail


def test_a_size_that_depends_on_data_does_not_send_a_loop_to_eager(device):
    source = """
def program(self, x, a, b, bits, pool, turns):
    def body(carry, row):
        inner = while_loop(torch.full((), 2, device=x.device), lambda each: dense(each + row), dense(carry))
        LaunchInPlace.apply(inner)
        return dense(carry + row + inner)
    return scan(body, dense(x), torch.stack([x, x])),

SETTINGS = Settings("compile", (Call(5, "separate", "whole", 0, 1),), 1, dynamic=False)
"""
    assert running.judge(source, "aot_eager", device).kind in ("ok", "refused")
