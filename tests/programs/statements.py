"""The kinds of statement in generated programs. Each takes a `Writer` and adds one line."""

import math

STATEMENTS = []


class Misfit(Exception):
    """The statement does not fit the tensors that there are."""


def statement(weight):
    def register(function):
        STATEMENTS.extend([function] * weight)
        return function

    return register


def _ranked(tensor):
    return tensor.dim() > 0


def _filled(tensor):
    return tensor.dim() > 0 and tensor.numel() > 0


def _floats(tensor):
    return tensor.is_floating_point()


def _broadcasts_to(target):
    def fits(tensor):
        pairs = zip(tensor.shape[::-1], target.shape[::-1])
        return tensor.dim() <= target.dim() and all(a in (1, b) for a, b in pairs)

    return fits


def _operand(w, target, exact=False):
    """A number, or a tensor that broadcasts to `target`."""
    if w.number(0, 3) == 3:
        return w.pick(("2", "-1", "0", "1", "0.5", "-0.0", "float('inf')", "True"))
    return w.tensor(_broadcasts_to(target), exact)[0]


def _dim(w, tensor):
    return w.number(-tensor.dim(), tensor.dim() - 1)


def _subscript(w, tensor):
    parts = []
    for size in tensor.shape[: w.number(1, tensor.dim())]:
        start = w.number(0, max(size - 1, 0))
        stop = w.number(start, size)
        options = [f"{start}:", ":", f"{start}:{stop + 1}", f"{start}::2", f"{start}:{stop}"]
        parts.append(w.pick(options + [str(start), str(start - size), "None, :"] * bool(size)))
    return ", ".join(parts)


def _indices(w, size, sizes, distinct=False):
    """Positions below `size`, from a literal or from the values of a tensor."""
    count = math.prod(sizes)
    if distinct:
        start = w.number(0, size - 1)
        if count > size:
            raise Misfit
        return f"(torch.arange({count}) + {start}).view({sizes}) % {size}"
    if w.number(0, 1) and count <= 6:
        return f"torch.tensor({[w.number(0, size - 1) for _ in range(count)]}).view({sizes})"
    name, _ = w.tensor(lambda t: t.numel() >= count, exact=True)
    whole = f"{name}.detach().flatten()[:{count}].nan_to_num(0, 1, 2).long()"
    return f"({whole} % {size}).view({sizes})"


@statement(3)
def arithmetic(w):
    x, tensor = w.tensor()
    y = _operand(w, tensor)
    forms = ["{x} + {y}", "{y} - {x}", "{x} * {y}", "torch.add({x}, {y}, alpha=2)", "-{x}"]
    w.define(w.pick([*forms, "{x} / 4", "{x} ** 2", "{x}.clone()"]).format(x=x, y=y))


@statement(1)
def outer_broadcast(w):
    x, _ = w.tensor()
    y, _ = w.tensor(lambda t: t.dim() == 1)
    w.define(f"{x}[..., None] {w.pick('+*-')} {y}")


@statement(2)
def smooth(w):
    x, tensor = w.tensor(_floats, exact=True)
    forms = ["{x}.sigmoid()", "{x}.tanh()", "{x}.clamp(max=3).exp()", "{x}.sin()", "{x}.log()"]
    forms += ["{x}.sqrt()", "F.silu({x})", "F.softplus({x})", "{x} / 3", "{x}.erf()"]
    forms += ["{x}.softmax({d})", "{x}.log_softmax({d})", "{x}.logsumexp({d})"] * tensor.dim()
    w.define(w.pick(forms).format(x=x, d=tensor.dim() and _dim(w, tensor)), rounds=True)


@statement(2)
def jump(w):
    x, tensor = w.tensor(exact=True)
    y = _operand(w, tensor, exact=True)
    forms = ["{x} > {y}", "{x} == {y}", "{x}.relu()", "{x}.abs()", "{x}.floor()", "{x}.sign()"]
    forms += ["torch.where({x} > 0, {x}, {y})", "torch.maximum({x}, {y})", "{x}.clamp(-1, 1)"]
    forms += ["{x} % 3", "{x} // 2", "{x}.isnan()", "{x}.masked_fill({x} < {y}, 2)", "{x}.bool()"]
    w.define(w.pick(forms).format(x=x, y=y))


@statement(1)
def cast(w):
    x, _ = w.tensor(exact=True)
    w.define(w.pick([f"{x}.to({w.float})", f"{x}.nan_to_num(0, 9, -9).long()", f"{x}.bool()"]))


@statement(3)
def view(w):
    x, tensor = w.tensor(_ranked)
    w.define(f"{x}[{_subscript(w, tensor)}]")


@statement(3)
def rearrange(w):
    x, tensor = w.tensor(_ranked)
    forms = [".transpose({a}, {b})", ".flatten()", ".unsqueeze({a})", ".squeeze()", ".detach()"]
    forms += [".reshape({reverse})", ".diagonal(0, {a}, {b})", ".expand(2, *{sizes})"]
    forms += [".chunk(2, {a})[-1]", ".unbind({a})[0]", ".unfold({a}, 2, 1)", ".contiguous()"]
    forms += [".flip({a})", ".roll(1, {a})", ".repeat(2, *[1] * {rank})", ".tril()", ".view(-1)"]
    sizes, a, b = tuple(tensor.shape), _dim(w, tensor), _dim(w, tensor)
    w.define(x + w.pick(forms).format(a=a, b=b, sizes=sizes, reverse=sizes[::-1], rank=len(sizes)))


@statement(1)
def join(w):
    x, tensor = w.tensor(_ranked)
    y, _ = w.tensor(lambda t: t.shape == tensor.shape)
    forms = ["torch.cat([{x}, {y}], {d})", "torch.stack([{x}, {y}, {x}], {d})"]
    forms += ["F.pad({x}, (1, 2))", "F.pad({x}, (-1, 1), value=1)"]
    w.define(w.pick(forms).format(x=x, y=y, d=_dim(w, tensor)))


@statement(3)
def reduce(w):
    smooth = w.number(0, 1)
    x, tensor = w.tensor(_ranked, exact=not smooth)
    forms = [".amax({d}, {k})", ".argmax({d}, {k})", ".min({d}, {k})[0]", ".any({d}, {k})"]
    forms += [".max()", ".min({d}, {k})[1]", ".sort(dim={d}, stable=True)[0]"]
    if smooth:
        forms = [".sum({d}, {k})", ".sum()", ".mean({d}, {k})", ".cumsum({d})", ".sum((0, -1))"]
    form = w.pick(forms)
    w.define(x + form.format(d=_dim(w, tensor), k=w.pick((False, True))), rounds="mean" in form)


@statement(1)
def product(w):
    x, tensor = w.tensor(lambda t: _ranked(t) and _floats(t))
    y, other = w.tensor(lambda t: t.shape[-1:] == tensor.shape[-1:] and _floats(t))
    w.define(f"{x} @ {y}" + ".mT" * (other.dim() > 1))


@statement(2)
def index(w):
    x, tensor = w.tensor(_filled)
    dim = w.number(0, tensor.dim() - 1)
    form = w.pick(["{x}[{lead}{i}]", "{x}.index_select({d}, {i})", "{x}.gather({d}, {i})"])
    sizes = [w.number(1, 3)]
    if "gather" in form:
        sizes = [*tensor.shape[:dim], *sizes, *tensor.shape[dim + 1 :]]
    positions = _indices(w, tensor.shape[dim], sizes)
    w.define(form.format(x=x, d=dim, i=positions, lead=":, " * dim))


def _writable(tensor):
    return not (tensor.requires_grad and (tensor._base is not None or tensor.is_leaf))


@statement(4)
def write(w):
    x, tensor = w.tensor(_writable)
    forms = ["{x}.add_({y})", "{x}.mul_({y})", "{x}.copy_({y})", "{x}.zero_()", "{x}.fill_(3)"]
    forms += ["{x}.neg_()", "torch.add({y}, {x}, out={x})", "{x}.sub_({y}, alpha=2)"]
    w.change(x, w.pick(forms).format(x=x, y=_operand(w, tensor)))


@statement(3)
def assign(w):
    x, tensor = w.tensor(lambda t: _ranked(t) and _writable(t))
    place = f"{x}[{_subscript(w, tensor)}]"
    source = _operand(w, eval(place, w.names))
    w.change(x, f"{place} {w.pick(('=', '+=', '=', '*='))} {source}")


@statement(2)
def assign_at_indices(w):
    x, tensor = w.tensor(lambda t: _filled(t) and _writable(t), exact=True)
    forms = ["{x}[{i}] = {y}", "{x}[{i}] += {y}", "{x}.index_fill_(0, {i}, 2)", "{x}[{x} > 0] = 1"]
    forms += ["{x}.index_add_(0, {j}, {x}[{j}] * 2)", "{x}.index_put_(({j},), {y}, True)"]
    i, j = (_indices(w, len(tensor), [w.number(1, 3)], distinct) for distinct in (True, False))
    w.change(x, w.pick(forms).format(x=x, i=i, j=j, y=_operand(w, tensor[0])))


@statement(1)
def changing_number(w):
    x, tensor = w.tensor(_filled)
    dim = w.number(0, tensor.dim() - 1)
    size, lead = tensor.shape[dim], ":, " * dim
    start = f"count % {max(size - 1, 1)}"
    views = [f"{x}[{lead}count % {size}]", f"{x}[{lead}{start} : {start} + 2]"]
    views += [f"{x}.narrow({dim}, {start}, 1)", f"{x}.select({dim}, -1 - count % {size})"]
    if w.number(0, 1):
        forms = [f"{x} * (count / 2)", f"{x} - count", f"torch.add({x}, {x}, alpha=count)"]
        return w.define(w.pick([*views, *forms, f"torch.full_like({x}, count)"]))
    place = w.pick(views)
    source = w.pick([_operand(w, eval(place, w.names)), "count"])
    w.change(x, f"{place}[...] {w.pick(('=', '+='))} {source}")


@statement(1)
def factory(w):
    x, _ = w.tensor()
    forms = [f"torch.zeros_like({x})", f"{x}.new_full({w.sizes()}, 2)", "torch.arange(4)"]
    w.define(w.pick([*forms, f"torch.tensor([1.0, -2.0, 0.5], dtype={w.float})"]))


@statement(1)
def draw(w):
    x, _ = w.tensor(_floats)
    if w.number(0, 2) == 2:
        fill = w.pick(("uniform_(-1, 2)", "normal_()", "bernoulli_(0.3)", "exponential_()"))
        return w.change(x, f"{x}.{fill}", rounds=True)
    forms = ["torch.rand_like({x})", "torch.randn_like({x})", "F.dropout({x}, 0.5)"]
    w.define(w.pick([*forms, "torch.randint(5, {x}.shape)"]).format(x=x), rounds=True)


@statement(3)
def backward(w):
    y, _ = w.tensor(lambda t: t.grad_fn is not None)
    x, _ = w.tensor(lambda t: t.is_leaf and t.requires_grad)
    loss = w.pick([f"{y}.sum()", f"({y} * {y}).sum()"])
    again = w.pick(("retain_graph=True", "create_graph=True"))
    w.define(f"torch.autograd.grad({loss}, {x}, {again})[0]", rounds=True)


@statement(1)
def track(w):
    x, _ = w.tensor(_floats)
    w.define(f"{x}.detach().clone().requires_grad_()")
