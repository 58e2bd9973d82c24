"""Makes random programs as text, and the smaller programs that a failing one may shrink to.

Every variable is a float32 matrix of one shape. The generator tracks only which storage each may be in; a program
that eager rejects is thrown away by running.py.
"""

import dataclasses
import itertools
import re
import textwrap

# Where `a`, `b` and `bits` lie, as expressions of `pool`, which has 3 * n rows, and of `new(rows, columns)`.
LAYOUTS = {
    "separate": "new(n, 4), new(n, 4), new(n, 4)",
    "transposed": "new(4, n).t(), new(n, 4), new(n, 4)",
    "parts of others": "new(n + 2, 4)[1:-1], new(n, 7)[:, 1:5], new(2 * n, 4)[::2]",
    "disjoint": "pool[:n], pool[n : 2 * n], new(n, 4)",
    "disjoint and typed": "pool[2 * n :], pool[:n], pool[n : 2 * n]",
    "overlapping": "pool[:n], pool[1 : n + 1], new(n, 4)",
    "overlapping and typed": "pool[1 : n + 1], new(n, 4), pool[2 : n + 2]",
    "interleaved": "pool[: 2 * n : 2], pool[1 : 2 * n : 2], new(n, 4)",
    "halves of another": "*new(2, n, 4), new(n, 4)",
    "the same elements": "pool[:n], pool[:n], new(n, 4)",
}
GRADIENT_LAYOUTS = {"whole": "leaf(n, 4)", "transposed": "leaf(4, n).t()", "slice": "leaf(n + 2, 6)[1:-1, 1:5]"}
BUFFER_LAYOUTS = {
    "separate": "new(8, 4), new(8, 4)",
    "pooled": "new(2, 8, 4).unbind()",
    "overlapping": "(both := new(9, 4))[:8], both[1:]",
}
FEATURES = ("breaks", "cond", "while_loop", "scan", "map", "region", "checkpoint", "tables", "backward writes")

_STATE, _INPUT, _WEIGHT = "state", "x", "weight"
_SOURCES = {
    "a": "a",
    "b": "b",
    "keys": "self.keys[:n]",
    "values": "self.values[:n]",
    "window": "pool[n - 1 : 2 * n - 1]",
    "floats": "bits.view(torch.float32)",
}
_PARTS = ["", "", "", "[1:]", "[:-1]", "[::2]", "[:, 1:3]", "[-1:]"]
_NAME = re.compile(r"\b\w+\b")


@dataclasses.dataclass(frozen=True)
class Call:
    rows: int
    layout: str
    gradient_layout: str
    skew: int  # elements before each tensor in its storage
    turns: int  # of a loop; the branch is taken if it is odd


@dataclasses.dataclass(frozen=True)
class Settings:
    way: str  # "compile", or a kind of export
    calls: tuple[Call, ...]
    backwards: int = 0
    buffers: str = "separate"
    dynamic: bool | None = None
    memory_budget: float = 1.0


@dataclasses.dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[str, ...]
    body: tuple["Statement", ...]
    result: str
    is_region: bool = False

    def lines(self):
        decorators = ["@torch.compiler.nested_compile_region"] if self.is_region else []
        body = [line for each in self.body for line in each.lines()]
        header = f"def {self.name}({', '.join(self.parameters)}):"
        return [*decorators, header, *(f"    {line}" for line in [*body, f"return {self.result}"])]


@dataclasses.dataclass(frozen=True)
class Statement:
    text: str
    plain: str | None = None  # what may stand in for it, if it defines a variable
    functions: tuple[Function, ...] = ()

    def lines(self):
        return [*(line for each in self.functions if not each.is_region for line in each.lines()), self.text]

    def regions(self):
        """They are defined at the top of the file, since Dynamo does not trace their decorator."""
        for function in self.functions:
            yield from (region for each in function.body for region in each.regions())
            if function.is_region:
                yield function


@dataclasses.dataclass(frozen=True)
class Program:
    body: tuple[Statement, ...]
    results: tuple[str, ...]
    settings: Settings

    def source(self):
        regions = ["\n".join(region.lines()) for each in self.body for region in each.regions()]
        lines = [*(line for each in self.body for line in each.lines()), f"return {', '.join(self.results)},"]
        used = set(_NAME.findall("\n".join(lines)))
        sources = {**_SOURCES, "weight": "self.weight[:n]"}
        start = [f"{name} = {value}" for name, value in sources.items() if name in used and name != value]
        body = textwrap.indent("\n".join(["n = x.shape[0]", *start, *lines]), "    ")
        function = f"def program(self, x, a, b, bits, pool, turns):\n{body}"
        return "\n\n".join([*regions, function, f"SETTINGS = {self.settings}\n"])

    def has_launch(self):
        return "launch" in self.source().lower()

    def without_launches(self):
        return dataclasses.replace(self, body=_without_launches(self.body))

    def smaller(self):
        """The programs that are one step simpler."""
        settings = self.settings
        changes = [{"calls": calls} for calls in _without_one(settings.calls) if calls]
        changes += [{"backwards": max(settings.backwards - 1, 0)}, {"buffers": "separate"}]
        changes += [{"dynamic": False}, {"memory_budget": 1.0}]
        for plain in {"layout": "separate"}, {"gradient_layout": "whole"}, {"skew": 0}:
            changes.append({"calls": tuple(dataclasses.replace(call, **plain) for call in settings.calls)})
        simpler = (dataclasses.replace(settings, **change) for change in changes)
        yield from (dataclasses.replace(self, settings=each) for each in simpler if each != settings)
        yield from (dataclasses.replace(self, body=body) for body in _smaller_bodies(self.body))
        yield from (dataclasses.replace(self, results=each) for each in _without_one(self.results) if each)


def _without_one(items):
    return [(*items[:index], *items[index + 1 :]) for index in reversed(range(len(items)))]


def _smaller_bodies(body):
    yield from _without_one(body)
    for index, statement in enumerate(body):
        options = [Statement(statement.plain)] if statement.plain else []
        for function in statement.functions:
            for inner in _smaller_bodies(function.body):
                changed = dataclasses.replace(function, body=inner)
                functions = tuple(changed if each is function else each for each in statement.functions)
                options.append(dataclasses.replace(statement, functions=functions))
        yield from ((*body[:index], option, *body[index + 1 :]) for option in options)


def _without_launches(body):
    def strip(statement):
        if "launch" in statement.text.lower():
            return Statement(statement.plain or "pass")
        functions = (dataclasses.replace(each, body=_without_launches(each.body)) for each in statement.functions)
        return dataclasses.replace(statement, functions=tuple(functions))

    return tuple(map(strip, body))


def generate(random, features=FEATURES):
    """`features` are those that it may have. Each program has only a few, so that they often meet."""
    settings = _settings(random)
    chosen = {each for each in features if random.random() < (0.35 if each in ("breaks", "checkpoint") else 0.22)}
    if settings.way != "compile":
        chosen -= {"breaks", "region"}  # PyTorch exports even a plain region wrongly if it is used twice
        if chosen & {"cond", "while_loop", "scan", "map"}:  # and it cannot export a checkpoint in control flow
            chosen -= {"checkpoint"}
    if not settings.backwards:
        chosen -= {"backward writes"}
    maker = _Maker(random, chosen, is_training=settings.backwards > 0)
    state = random.sample(sorted(_SOURCES), random.randint(1, 3))
    scope = _Scope({"x": _INPUT, "weight": _WEIGHT, **dict.fromkeys(state, _STATE)})
    body = maker.body(scope, random.randint(3, 6))
    made = [name for name in scope.storages if name.startswith("v") and name[1:].isdigit()]
    results = [*made[-1:], *maker.must_return, *(maker.any(scope) for _ in range(random.randint(1, 2)))]
    results = [name if name in made and random.random() < 0.7 else f"{name} * 2" for name in dict.fromkeys(results)]
    return Program(body, tuple(results), settings)


def _settings(random):
    def call():
        layout = random.choice(["separate"] * 4 + list(LAYOUTS))
        sizes = random.choice([3, 5, 6]), layout, random.choice(list(GRADIENT_LAYOUTS))
        return Call(*sizes, random.choice([0, 0, 1, 4]), random.randint(1, 2))

    way = random.choice(["compile"] * 12 + ["export", "strict export", "decomposed export", "compiled export"])
    first, other, buffers = call(), call(), random.choice(list(BUFFER_LAYOUTS))
    # A change of layout or size costs a compilation, so most second calls change only the data.
    fields = ["rows", "layout", "layout", "gradient_layout", "skew", *["turns"] * 5] if way == "compile" else ["turns"]
    field = random.choice(fields)
    second = dataclasses.replace(first, **{field: getattr(other, field), "turns": 3 - first.turns})
    if way != "compile":
        return Settings(way, (first, second), buffers=buffers)
    backwards, dynamic = random.choice([0, 0, 0, 1, 1, 1, 2]), random.choice([None, None, False, False, True])
    budget = random.choice([1.0, 1.0, 1.0, 0.5, 0.0]) if backwards else 1.0
    return Settings(way, (first, second), backwards, buffers, dynamic, budget)


@dataclasses.dataclass
class _Scope:
    storages: dict[str, str]  # by variable. All inputs and buffers without a gradient count as one.
    depth: int = 0
    policy: str = ""  # of the checkpoint around it. It may then be recomputed, so it writes only what it has made.
    own: set[str] = dataclasses.field(default_factory=set)  # the storages that it has made
    tables: list[str] = dataclasses.field(default_factory=list)


class _Maker:
    def __init__(self, random, features, is_training):
        self.random, self.features, self.is_training = random, features, is_training
        self.numbers = itertools.count()
        self.with_gradient = {_INPUT, _WEIGHT} if is_training else set()
        self.frozen = {_WEIGHT}  # storages that a recomputation reads. No one can say what a write to them should do.
        self.in_tables = set()
        self.must_return = []  # or eager would skip a backward that a graph runs with zeros
        self.spent = set()  # storages that a backward may write, so that a checkpoint finds other values there

    def body(self, scope, count):
        statements = []
        while len(statements) < count:
            kinds, weights = zip(*self.kinds(scope), strict=True)
            statements += filter(None, [self.random.choices(kinds, weights)[0](scope)])
        return (*statements, *(Statement(f"launch_through({table})") for table in scope.tables))

    def kinds(self, scope):
        yield from [(self.arithmetic, 3), (self.in_place, 2), (self.launch, 4), (self.launch_new, 1)]
        yield from [(self.function, 3 if self.is_training else 0.3), (self.function_in_place, 0.5)]
        subgraphs = {"cond": self.cond, "while_loop": self.while_loop, "scan": self.scan, "map": self.map}
        subgraphs |= {"region": self.region, "checkpoint": self.checkpoint}
        if scope.policy:  # PyTorch itself fails on loops in a checkpoint, and on any control flow in a selective one
            allowed = ("checkpoint", "cond", "region") if scope.policy == "full" else ("checkpoint",)
            subgraphs = {name: subgraphs[name] for name in allowed}
        on_top = {"breaks": self.graph_break, "tables": self.table, "backward writes": self.writing_backward}
        possible = {**(subgraphs if scope.depth < 2 else {}), **(on_top if scope.depth == 0 else {})}
        yield from ((kind, 2.5 / (1 + scope.depth)) for name, kind in possible.items() if name in self.features)

    # Variables

    def any(self, scope):
        """Later ones are likelier, which makes chains."""
        names = list(scope.storages)
        return self.random.choices(names, [1 + index / 2 for index in range(len(names))])[0]

    def differentiable(self, scope):
        names = [name for name, storage in scope.storages.items() if storage in self.with_gradient]
        return self.random.choice(names[-3:]) if names else self.any(scope)

    def target(self, scope, allows):
        names = [name for name, storage in scope.storages.items() if storage not in self.frozen and allows(storage)]
        return self.random.choice(names) if names else None

    def saved(self, scope, name):
        """An operand that autograd will save. A subgraph's backward runs its forward again, so there it must last."""
        if scope.depth and self.is_training:
            if scope.storages[name] not in {*scope.own, _WEIGHT}:
                return f"({name} + 1)"
            self.frozen.add(scope.storages[name])
        return name

    def define(self, scope, expression, *operands, functions=(), has_gradient=False):
        name = f"v{next(self.numbers)}"
        if has_gradient or any(scope.storages[each] in self.with_gradient for each in operands):
            self.with_gradient.add(name)
        scope.storages[name] = name
        scope.own.add(name)
        return Statement(f"{name} = {expression}", f"{name} = {operands[0]} + 1", functions)

    # Statements. Each returns None if the scope has nothing that suits it.

    def arithmetic(self, scope):
        p, q = self.any(scope), self.any(scope)
        if self.random.random() < 0.3:
            return self.define(scope, f"{self.saved(scope, p)} * {self.saved(scope, q)}", p, q)
        if self.random.random() < 0.4:
            return self.define(scope, self.random.choice([f"{p} + {q}", f"{p} - {q}.sum(0)"]), p, q)
        if self.random.random() < 0.2:
            view = self.define(scope, f"{p}[:]", p)
            scope.storages[view.text.split()[0]] = scope.storages[p]
            return view
        forms = ["{}.clone()", "{} * 1", "{}.flip(0)", "torch.zeros_like({})", "{}.t().contiguous().t() + 2"]
        return self.define(scope, self.random.choice([*forms, "torch.cat([{0}, {0}])[1 : 1 + len({0})]"]).format(p), p)

    def in_place(self, scope):
        dst = self.target(scope, lambda storage: storage in scope.own or (storage == _STATE and scope.depth == 0))
        if dst is None:
            return None
        src, part = self.any(scope), self.random.choice(_PARTS)
        if scope.storages[dst] == _STATE:
            src += ".detach()"
        elif scope.storages[src] in self.with_gradient:
            self.with_gradient.add(scope.storages[dst])
        forms = [f"{dst}{part}.add_(1)", f"{dst}{part}.mul_(2)", f"{dst}[0] = 5", f"{dst}{part}.copy_({src}{part} + 1)"]
        forms += [f"{dst}.index_put_((two_rows({dst}),), {src}[:2] + 1, accumulate={each})" for each in (False, True)]
        if scope.storages[dst] == _STATE:
            forms += ["bits.bitwise_xor_(SIGN_BIT)", "pool.add_(1)"]
            # Without a launch in its graph, the op would be PyTorch's alone.
            other = self.target(scope, lambda storage: storage == _STATE)
            forms += [f"update_both({dst}{part}, {other}); launch('update', {other}, {dst})"] * 2
        return Statement(self.random.choice(forms))

    def launch_target(self, scope):
        if scope.depth == 0:
            return self.target(scope, lambda storage: storage not in self.with_gradient or self.random.random() < 0.3)
        if scope.policy:
            return self.target(scope, lambda storage: storage in scope.own - self.with_gradient)
        # A write to what a loop carries may be refused, which tests nothing else in the program.
        rarely = {name for name in scope.storages if name.startswith("p") and self.random.random() < 0.75}
        return self.target(scope, lambda storage: storage not in self.with_gradient | rarely)

    def launch(self, scope):
        if (dst := self.launch_target(scope)) is None:
            return None
        src, part = self.any(scope), self.random.choice(_PARTS)
        op = self.random.choice(["update", "update", "scramble", "accumulate"])
        if scope.depth == 0 and scope.storages[dst] == _STATE and self.random.random() < 0.2:
            dst, src = self.random.choice([("bits", src), ("pool", "pool"), (dst, "bits")])
        return Statement(f"launch({op!r}, {dst}{part}, {src}{part})")

    def launch_new(self, scope):
        src = self.any(scope)
        statement = self.define(scope, f"launch_new({self.random.choice(['scramble', 'accumulate'])!r}, {src})", src)
        self.with_gradient.discard(statement.text.split()[0])
        return statement

    def function(self, scope):
        p, q = self.differentiable(scope), self.any(scope)
        if self.random.random() < 0.5:  # Dynamo does not take one tensor twice
            other = f"({q} + 1)" if p == q else self.saved(scope, q)
            return self.define(scope, f"LaunchProduct.apply({self.saved(scope, p)}, {other})", p, q)
        statement = self.define(scope, f"LaunchSavingResult.apply({p})", p)
        if scope.depth:
            self.frozen.add(statement.text.split()[0])
        return statement

    def function_in_place(self, scope):
        dst = self.target(scope, scope.own.__contains__)
        return dst and Statement(f"LaunchInPlace.apply({dst}{self.random.choice(_PARTS)})")

    def writing_backward(self, scope):
        p, tally = self.differentiable(scope), self.target(scope, lambda storage: storage not in self.with_gradient)
        calls = [f"LaunchReusingSaved.apply({p})", f"LaunchSpendingResult.apply({p})"]
        calls += [f"LaunchKeepingTally.apply({p}, {tally})"] if tally else []
        statement = self.define(scope, self.random.choice(calls), p)
        self.must_return.append(name := statement.text.split()[0])
        self.spent.add(scope.storages[name])
        return statement

    def graph_break(self, scope):
        return Statement("torch._dynamo.graph_break()")

    def table(self, scope):
        """Each table is followed at the program's end at the latest."""
        if scope.tables and self.random.random() < 0.6:
            return Statement(f"launch_through({scope.tables.pop()})")
        if (dst := self.launch_target(scope)) is None:
            return None
        scope.tables.append(f"table{next(self.numbers)}")
        self.in_tables.add(scope.storages[dst])
        maker, part = self.random.choice(["host_table", "launch_table"]), self.random.choice(_PARTS)
        return Statement(f"{scope.tables[-1]} = {maker}({dst}{part}, {self.any(scope)}{part})")

    # Subgraphs

    def function_of(self, scope, parameters, captured, *, policy="", is_region=False):
        """`parameters` holds for each its storage, or None for a new one, and whether it may need a gradient."""
        names = [f"p{next(self.numbers)}" for _ in parameters]
        storages = {name: scope.storages[name] for name in captured}
        for name, (storage, has_gradient) in zip(names, parameters, strict=True):
            storages[name] = storage or name
            if has_gradient:
                self.with_gradient.add(storages[name])
        inner = _Scope(storages, scope.depth + 1, policy or scope.policy)
        body = self.body(inner, self.random.randint(1, 3 - scope.depth))
        result = f"dense({' + '.join(dict.fromkeys([*names, self.any(inner), list(inner.storages)[-1]]))})"
        return Function(f"body{next(self.numbers)}", tuple(names), body, result, is_region)

    def captured(self, scope, *taken):
        """One variable at most in each storage, and none in those `taken`: PyTorch refuses aliases in a subgraph."""
        names = {scope.storages[name]: name for name in (self.any(scope) for _ in range(self.random.randint(1, 3)))}
        return [name for storage, name in names.items() if storage not in taken]

    def passed(self, scope, name):
        return scope.storages[name], scope.storages[name] in self.with_gradient

    def subgraph(self, scope, expression, operand, *functions):
        return self.define(scope, expression, operand, functions=functions, has_gradient=self.is_training)

    def cond(self, scope):
        p = self.any(scope)
        captured = self.captured(scope, scope.storages[p])
        branches = [self.function_of(scope, [self.passed(scope, p)], captured) for _ in range(2)]
        flag = "turns == 1" if scope.depth == 0 else f"{p}.detach().sum() > 30"
        return self.subgraph(scope, f"cond({flag}, {branches[0].name}, {branches[1].name}, {p})", p, *branches)

    def while_loop(self, scope):
        p, body = self.any(scope), self.function_of(scope, [(None, self.is_training)], self.captured(scope))
        turns = "turns" if scope.depth == 0 else f"torch.full((), 2, device={p}.device)"
        return self.subgraph(scope, f"while_loop({turns}, {body.name}, dense({p}))", p, body)

    def items(self, scope, may_lack_gradient=True):
        """What a scan or a map goes over, and the parameter for one item."""
        if scope.depth == 0 and may_lack_gradient and self.random.random() < 0.4:
            return "pool.view(3, n, 4)", (_STATE, False)
        return f"torch.stack([{self.differentiable(scope)}, {self.any(scope)}])", (None, self.is_training)

    def scan(self, scope):
        # PyTorch cannot train through a scan whose items get no gradient.
        p, (items, item) = self.differentiable(scope), self.items(scope, may_lack_gradient=not self.is_training)
        body = self.function_of(scope, [(None, self.is_training), item], self.captured(scope, item[0]))
        return self.subgraph(scope, f"scan({body.name}, dense({p}), {items})", p, body)

    def map(self, scope):
        items, item = self.items(scope)
        body = self.function_of(scope, [item], self.captured(scope, item[0]))
        return self.subgraph(scope, f"map_sum({body.name}, {items})", self.any(scope), body)

    def region(self, scope):
        p = self.differentiable(scope)
        if not (others := self.captured(scope, scope.storages[p])):
            return None
        q = others[0]
        body = self.function_of(scope, [self.passed(scope, p), self.passed(scope, q)], [], is_region=True)
        once = f"{body.name}({p}, {q})"
        is_like_result = (scope.storages[p] in self.with_gradient) == self.is_training
        twice = is_like_result and self.random.random() < 0.6
        return self.subgraph(scope, f"{body.name}({once}, {q})" if twice else once, p, body)

    def checkpoint(self, scope):
        p = self.differentiable(scope)
        can_last = scope.depth == 0 and scope.storages[p] not in {_STATE, *self.in_tables, *self.spent}
        if can_last:
            self.frozen.add(scope.storages[p])
        captured = [name for name, storage in scope.storages.items() if storage == _WEIGHT]
        policy = self.random.choice(["full", "full", "save", "recompute", "save products"])
        body = self.function_of(scope, [(None, self.is_training)], captured, policy=policy)
        body = dataclasses.replace(
            body, result=self.random.choice(["{}", "{}", "{}.repeat(1, 2)[:, 2:6]"]).format(body.result)
        )
        return self.subgraph(scope, f"checkpoint({policy!r}, {body.name}, {p if can_last else f'{p} + 1'})", p, body)
