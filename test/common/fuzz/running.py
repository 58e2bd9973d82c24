"""Runs a program eagerly and compiled, and says how that came out."""

import dataclasses
import functools
import itertools
import linecache
import math
import random
import re
import sys
import types
from unittest import mock

import torch
import torch._functorch.config

from torch_triton_hop.errors import TritonHopError

from . import kit, programs

FAILURES = ("wrong", "error", "crash")

_LARGEST_EXACT = 2**20  # leaves room for the sums that lead to a value
_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`kind` is "ok", "refused", one of FAILURES, "upstream" if it fails with no launch too, or "invalid" in eager."""

    kind: str
    cause: str = ""  # short, and the same for a program and its shrunken form
    detail: str = ""
    source: str = ""


def hunt_one(seed, backend, device, features=programs.FEATURES, shrink_steps=0):
    """The outcome of the first program of this seed that launches a kernel and that eager accepts."""
    generator, outcome = random.Random(seed), Outcome("invalid")
    while outcome.kind == "invalid":
        if (program := programs.generate(generator, features)).has_launch():
            outcome = judge(program.source(), backend, device)
    if outcome.kind not in FAILURES:
        return outcome
    program, outcome = _shrunk(program, outcome, lambda each: judge(each.source(), backend, device), shrink_steps)
    # Only a shrunken program shows that its launches do not matter. A larger one may have two faults.
    if shrink_steps and _fails_in_pytorch_alone(program, outcome, backend, device):
        return dataclasses.replace(outcome, kind="upstream", cause=f"{outcome.kind}: {outcome.cause}")
    return outcome


def _fails_in_pytorch_alone(program, outcome, backend, device):
    """A launch may raise what in-place ops in its place raise. It may not be wrong where they are."""
    if _is_alike(judge(program.without_launches().source(), backend, device), outcome):
        return True
    if outcome.kind != "error" or "table" in program.source():
        return False
    with mock.patch.object(kit, "launch", kit.launch_by_ops):
        broken = program.source().replace("LaunchInPlace.", "after_a_break(LaunchInPlace).")  # as we may break for it
        sources = dict.fromkeys((program.source(), broken))
        return any(_is_alike(judge(source, backend, device), outcome) for source in sources)


def _is_alike(outcome, other):
    return outcome.kind == other.kind and (outcome.kind == "wrong" or outcome.cause == other.cause)


def _shrunk(program, outcome, judge_program, steps):
    position = 0  # what did not help before the last success rarely helps after it, so it goes on from there
    while steps and (candidates := [each for each in program.smaller() if each.has_launch()]):
        for index in range(position, position + len(candidates)):
            found = judge_program(candidate := candidates[index % len(candidates)])
            steps -= found.kind != "invalid"
            if _is_alike(found, outcome):
                program, outcome, position = candidate, found, index % len(candidates)
                break
            if not steps:
                break
        else:
            break
    return program, outcome


def judge(source, backend, device):
    module = _load(source)
    try:
        is_one_graph = "_break" not in source and "InPlace" not in source  # Dynamo may break at `mark_dirty`
        may_nest = len(re.findall(r"\b(?:cond|while_loop|scan|map_sum)\(", source)) > 1
        with torch._dynamo.config.patch(capture_scalar_outputs=may_nest):  # Dynamo needs it for a loop in a loop
            return dataclasses.replace(_judge(module, is_one_graph, backend, device), source=source)
    finally:
        torch._dynamo.reset()
        del sys.modules[module.__name__], linecache.cache[module.__file__]


def _judge(module, is_one_graph, backend, device):
    try:
        expected = _observe(module, device, lambda model, inputs: model)
    except (NameError, RuntimeError) as error:  # shrinking removed a definition, or autograd objects
        return Outcome("invalid", detail=str(error))
    if any(value.abs().max() > _LARGEST_EXACT for value in expected.values()):
        return Outcome("invalid", detail="its numbers are too large to be exact")
    options = {"activation_memory_budget": module.SETTINGS.memory_budget}
    if module.SETTINGS.backwards > 1:  # PyTorch refuses to retain a graph that has donated its saved tensors
        options["donated_buffer"] = False
    try:
        with torch._functorch.config.patch(options):
            actual = _observe(module, device, functools.partial(_build, module.SETTINGS, is_one_graph, backend))
    except Exception as error:
        return _outcome_of(error)
    for name, value in expected.items():
        if not torch.equal(actual[name], value):
            detail = f"{name} is {actual[name].flatten().tolist()}\nand in eager {value.flatten().tolist()}"
            return Outcome("wrong", name, detail)
    return Outcome("ok")


def _outcome_of(error):
    chain = []
    while error is not None and error not in chain:
        chain.append(error)
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
    named = next((each for each in chain if isinstance(each, TritonHopError)), None)
    root = named or chain[-1]
    words = re.findall(r"\b[A-Za-z_]+\b", re.sub(r"`.*?`", "", str(root).strip().partition("\n")[0]))
    cause = f"{type(root).__name__}: {' '.join(words[:14])}"
    is_upstream = "context `mark_dirty`" in str(root)  # Dynamo cannot trace it without gradients, whatever the Function
    return Outcome("refused" if named else "upstream" if is_upstream else "error", cause, str(chain[0])[:1500])


def _load(source):
    module = types.ModuleType(f"hunted_{next(_numbers)}")
    file = module.__file__ = f"<{module.__name__}>"
    sys.modules[module.__name__], linecache.cache[file] = module, (len(source), None, source.splitlines(True), file)
    vars(module).update({name: value for name, value in vars(kit).items() if not name.startswith("_")})
    vars(module).update(Settings=programs.Settings, Call=programs.Call)
    exec(compile(source, file, "exec"), vars(module))
    return module


def _build(settings, is_one_graph, backend, model, make_inputs):
    if settings.way == "compile":
        return torch.compile(model, backend=backend, fullgraph=is_one_graph, dynamic=settings.dynamic)
    examples = tuple(each.detach() for each in make_inputs())  # PyTorch cannot decompose with guards on a `_base`
    exported = torch.export.export(model, examples, strict=settings.way == "strict export")
    is_decomposed = settings.way in ("decomposed export", "compiled export")
    module = (exported.run_decompositions() if is_decomposed else exported).module()
    return torch.compile(module, backend=backend) if settings.way == "compiled export" else module


class _Data:
    """Makes the same tensors each time, and remembers their whole storages."""

    def __init__(self, seed, device, skew=0, requires_grad=False):
        self.generator, self.device = torch.Generator().manual_seed(seed), device
        self.skew, self.requires_grad, self.storages, self.leaves = skew, requires_grad, [], []

    def numbers(self, *shape):
        return torch.randint(1, 5, shape, generator=self.generator).to(self.device, torch.float32)

    def new(self, *shape):
        self.storages.append(self.numbers(self.skew + math.prod(shape)))
        return self.storages[-1][self.skew :].view(shape) if self.skew else self.storages[-1].view(shape).detach()

    def leaf(self, *shape):
        self.leaves.append(self.new(*shape).detach().requires_grad_(self.requires_grad))
        return self.leaves[-1]

    def inputs(self, call):
        names = {"n": call.rows, "new": self.new, "leaf": self.leaf, "pool": self.new(3 * call.rows, 4)}
        x = eval(programs.GRADIENT_LAYOUTS[call.gradient_layout], names)
        a, b, bits = eval(f"({programs.LAYOUTS[call.layout]})", names)
        return x, a, b, bits.view(torch.int32), names["pool"], torch.tensor(call.turns, device=self.device)


def _model(module, data):
    model = type("Model", (torch.nn.Module,), {"forward": module.program, "__module__": module.__name__})()
    model.weight = torch.nn.Parameter(data.numbers(8, 4), requires_grad=module.SETTINGS.backwards > 0)
    buffers = eval(programs.BUFFER_LAYOUTS[module.SETTINGS.buffers], {"new": data.new})
    for name, buffer in zip(("keys", "values"), buffers, strict=True):
        model.register_buffer(name, buffer)
    return model


def _observe(module, device, build):
    """All that the caller can see, by name: results, gradients and whole storages, after each forward and backward."""
    settings, state, seen = module.SETTINGS, _Data(0, device), {}
    model = _model(module, state)
    with torch.set_grad_enabled(settings.backwards > 0):
        run = build(model, lambda: _Data(0, device, settings.calls[0].skew).inputs(settings.calls[0]))
        for number, call in enumerate(settings.calls, 1):
            data = _Data(number, device, call.skew, settings.backwards > 0)
            results = run(*data.inputs(call))
            visible = {"result": results, "input storage": data.storages, "buffer storage": state.storages}
            _note(seen, visible, f"call {number}")
            for turn in range(1, settings.backwards + 1):
                gradients = _gradients(results, [*data.leaves, model.weight], data, turn < settings.backwards)
                _note(seen, {"gradient": gradients, **visible}, f"backward {turn} of call {number}")
    return seen


def _gradients(results, leaves, data, retain_graph):
    """A gradient that is missing counts as zeros, which is what a graph gives for an unused result."""
    pairs = [(each, data.numbers(*each.shape)) for each in results]
    if not (pairs := [pair for pair in pairs if pair[0].requires_grad]):
        return list(map(torch.zeros_like, leaves))
    outputs, seeds = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, leaves, seeds, retain_graph=retain_graph, materialize_grads=True)


def _note(seen, groups, moment):
    for kind, tensors in groups.items():
        seen.update({f"{kind} {index} after {moment}": each.detach().clone() for index, each in enumerate(tensors)})
