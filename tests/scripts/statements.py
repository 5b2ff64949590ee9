"""The pieces that scripts are made of.

In a template, `{t}` is a tensor variable, `{e}` an expression that gives a tensor of four elements,
`{k}` an integer variable, `{c}` a condition, `{late}` one that holds only after regions have
compiled, and `{block}` a block. Values stay small and in
float64, so that rounding decides no branch.
"""

PRELUDE = """
import contextlib, dataclasses, itertools, random, time
import numpy, torch

torch.set_default_dtype(torch.float64)
net = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.5)
table, shared, square = torch.randn(16, 4), torch.randn(4), torch.eye(4)
numbers, batches = itertools.count(), itertools.cycle(torch.randn(3, 4))
rng, own_generator = numpy.random.default_rng(0), torch.Generator().manual_seed(0)
buffer, order = numpy.zeros(4), numpy.array([2, 0, 3, 1])
log, kept, ticks, count = [], [], [], 0

@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int

class Empty(Exception):
    def __len__(self):
        return 0

class Box:
    def __init__(self):
        self.t, self.n = torch.zeros(4), 0
    def __enter__(self):
        self.n += 1
        return self.t
    def __exit__(self, kind, error, traceback):
        self.n += 10 if kind else 2
        return kind is ZeroDivisionError
    def mix(self, x):
        return (x + self.t).tanh()

class Noisy:
    def __init__(self, t):
        self.t = t
    def __del__(self, output=output):  # It may be collected while a later script runs.
        print("freed", file=output)

box = Box()

def inputs(i):
    x, where = table[i] * 1, torch.tensor([7 if i in (8, 11) else i % 4])
    return i, x, where, torch.ones(3 if i == 9 else 4), torch.tensor(-1.0 if i == 10 else 1.0)

feed = [inputs(i) for i in steps]
"""
PARAMETERS = "i, x, where, ragged, sign"
#: Each scope starts so. `u` and `later` are left unbound.
OPENING = "a, b, c, k, n, s = x, x * 0.5, shared + 1, 0, 1, 0.25\narray, index = buffer + 1, order"
TENSORS, INTEGERS = ("a", "b", "c"), ("k", "n")
VARIABLES = (*TENSORS, *INTEGERS, "s", "array", "index", "u")

LATE = ("i == 7", "i == 9", "i > 8", "i in (8, 10)", "sign < 0", "where.item() > 4")
CONDITIONS = (
    *LATE,
    *("i % 2", "i < 99", "{k} > 2", "s > 0.137", "{t}.sum() > 0.137", "({e}).abs().max() < 7.1"),
    *("random.random() < 0.5", "i >= 0 and {t}.mean() < 0.731", "not (c := {e}).sum() > 9.7"),
)
EXPRESSIONS = (
    *("({t} * {t} + 0.5).tanh()", "{t} * 0.5 - {t} * 0.25", "({t} + x).sigmoid() * 2 - 1") * 3,
    *("({e}).tanh() * s", "torch.tanh({t} * i + {k})", "({t} + shared * 2).tanh()"),
    *("box.mix({t}) * 0.5", "({t} * 0.5 + torch.rand(4)).tanh()", "{t}.flip(0).relu() - 0.5"),
    "(({e}) if {c} else {t}) * 0.5",
    "torch.stack([({t} * j).tanh() for j in range(3)]).mean(0)",
    "sum((a * 0.25).tanh() for a in ({t}, {t}))",
    "torch.stack([b.tanh() * 0.5 for b in ({t}, x)]).sum(0)",
    "(lambda v, w={t}: (v * w + {t}).tanh())({t})",
    "({t}\n    .mul(0.5)\n    .add({t})\n    .tanh())",
)
#: Expressions that a region must be cut around.
BLOCKED = (
    *("({e}) * random.random()", "({e}) * 0.5 + next(batches) * 0.5", "({e}) * rng.random()"),
    *("torch.from_numpy(({e}).numpy() * 0.5)", "({e}) * (next(numbers) % 3 - 1)"),
    *("(torch.as_tensor(array) * {t} + 1).tanh()", "(torch.tensor(array) + {t} * 2).tanh()"),
    *("({t}[index] * 2 + {t}).tanh()", "(table[index, 1] * {t} + 1).tanh()"),
    "torch.as_tensor(array, dtype=torch.float32).round().double() * 0.1 + {t} * 0.5",
)
#: Expressions that come to raise, mostly once their region replays.
FAILING = (
    "({e}) * 0.5 + {t}.index_select(0, where) * 0.5",
    "({e}) * ragged",
    "torch.linalg.cholesky(square * sign) @ ({e})",
    "({t} * 2\n    + {t}\n    .gather(0, where)).tanh()",
    "({e}) * (1 / (i - 8))",
    "({e}) * 0.5 + (u if {late} else x) * 0.5",
    "({e}) * (missing if {late} else 1)",
)

WORK = (
    *("{t} = {e}",) * 12,
    *("{t}, {t} = {e}, {t}", "{t} = {t} = {e}", "{t} = {t}", "{t} = ({e})[:]", "u = {e}"),
    *("{t}.mul_(0.5).add_(0.25)", "{t} *= ({e}).tanh()", "{t}[1:3] = ({e})[:2]", "{t}[0] = s"),
    *("{t} = table[i] * 0.5 + {t} * 0.5", "{t} = table[i : i + 2].mean(0)", "{t} = table[i + 1]"),
    *("s = ({e}).mean().item()", "s = s * 0.5 + ({e}).mean().item()", "{k} += 1", "{k} = i % 3"),
    *("box.t = {e}", "box.n += 1", "shared = {e}", "count += 1", "log.append({e})"),
    *("{t}: torch.Tensor = {e}", "{t} = (u := {e}) * 0.5", "{t}, *rest = {e}, {t}, {k}"),
    "{t} = {t} * 0.5 + torch.rand(4, generator=own_generator) * 0.5",
    "held = Noisy({e})\n{t} = {e}\nprint('held')\nheld = None",
    "u = {e}\n{t} = u * 0.5\ndel u",
    "kept.append(lambda: ({t}, {k}))",
    "kept.extend([lambda: (j, {t}) for j in range(2)])",
    "with torch.no_grad():\n    {t} = net({e}).tanh()",
)
TRAINING = (
    "loss = (net({t}) - {t}).square().mean()\n{maybe}\noptimizer.zero_grad()\nloss.backward()\n"
    "optimizer.step()\ns = loss.item() % 0.731",
    "optimizer.zero_grad()\nnet({e}).tanh().sum().backward()\n{maybe}\noptimizer.step()",
    "out = net({e}).tanh() * 2\n{maybe}\n(out * {t}).sum().backward()\n{t} = out.detach() * 0.5",
)
BLOCKERS = (
    *("print(i, {k}, f'{{s + 0.0137:.4g}}')", "print('%.4g' % (({e}).sum() + 0.0137))") * 2,
    *("{t} = {blocked}",) * 8,
    *("ticks.append(time.perf_counter_ns())", "s = random.random()", "{k} = next(numbers) % 4"),
    *("array = rng.normal(size=4)", "index = numpy.random.permutation(4)", "array *= 0.5"),
    *("array = ({e}).numpy()", "buffer[:] = ({e}).numpy()", "{t} = torch.from_numpy(array)"),
    *("array = {t}.numpy()", "{t} = next(batches)", "import math\ns = math.cos(s)"),
    "if {late}:\n    index = index.astype('int32') if i % 2 else numpy.arange(4)[::-1]",
    "if {late}:\n    print('rare', {k})\n    {t} = {e}",
)
FAULTS = (
    *("{t} = {failing}",) * 6,
    *("if {late}:\n    raise ValueError(i)", "if {late}:\n    raise Frozen({k})"),
    *("if {late}:\n    raise Empty from KeyError(i)", "assert not {late}, ({e}).shape"),
    *("if {late}:\n    del {t}", "if {late}:\n    del u", "if {late}:\n    later += 1"),
    "if i != 9:\n    u = {e}\n{t} = {e}\n{t} = (u * 2 + 1).tanh()",
)
#: `{body}` is a block from which `break` and `continue` leave this statement.
COMPOUND = (
    *("if {c}:\n{block}", "if {c}:\n{block}\nelse:\n{block}", "if {late}:\n{block}"),
    *("for j in range(2):\n{body}", "for j in range(i % 3):\n{body}\nelse:\n{block}"),
    *("for {t} in ({e}, {t}):\n{body}", "for {k}, {t} in enumerate(table[:2]):\n{body}"),
    "{turns} = 0\nwhile ({turns} := {turns} + 1) < 3 and {c}:\n{body}\nelse:\n{block}",
    "try:\n{risky}\nexcept Exception as error:\n    note(error)\n{block}",
    "try:\n{risky}\nexcept (IndexError, RuntimeError):\n{block}\nelse:\n{block}",
    "try:\n{risky}\nexcept UnboundLocalError:\n    {t} = {e}",
    "try:\n{risky}\nexcept Exception as error:\n    {t} = {e}\n    raise error",
    "try:\n{risky}\nexcept Exception:\n{block}\n    raise",
    "try:\n{risky}\nfinally:\n{block}",
    *("with box as {t}:\n{risky}", "with torch.no_grad(), box:\n{block}"),
    "with contextlib.suppress(IndexError, NameError):\n{risky}",
    "match i % 3, {e}:\n    case 0, {t}:\n{deeper}\n    case {k}, _ if {c}:\n{deeper}",
)
