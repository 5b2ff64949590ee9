"""Native recipes against the Python evaluator, step kind by step kind."""

import collections
import gc
import random
import sys
import threading
import types
import weakref

import pytest
import torch

from ostinato._torch.tensor_abi import bump_versions
from ostinato.ir import evaluator
from ostinato.ir import recipe as r
from ostinato.ir.graph import Node, Type
from ostinato.ir.prims import Exit
from ostinato.plan.steps import Call, Input, Plan, Ref, Returned
from ostinato.runtime.guards import EXITED, MISS, GuardedCall, dicts
from ostinato.runtime.plans import compile_plan

X, Y, Z, A, B, C, D, E, RESULT = range(2, 11)


def recipe(*before, arguments=(X,), inputs=(), outputs=(), after=(), shown=()):
    """Its arguments are in slots from X, and its result is a tuple of the slots `shown`."""
    after = (*after, r.Pack(RESULT, tuple, shown))
    return r.Recipe(500, (r.Items(arguments, r.ARGS), *before), inputs, outputs, after, RESULT)


def entry(*before, program=tuple, **options):
    return GuardedCall(recipe(*before, **options), program)


def evaluate(native, args, kwargs):
    slots = evaluator.start(native.recipe, args, kwargs)
    if evaluator.first_miss(native.recipe.before, slots):
        return MISS
    for step in native.recipe.after:
        evaluator.run_step(step, slots)
    return slots[native.recipe.result]


def hits(native, *args, **kwargs):
    """Whether it hits: twice over, as the evaluator does, and with no reference gained or lost."""
    expected = evaluate(native, args, kwargs)
    loaded = () if expected is MISS else expected
    watched = [obj for obj in (*args, *loaded) if sys.getrefcount(obj) < 30]
    counts = [sys.getrefcount(obj) for obj in watched]
    for _ in range(2):
        found = native.call(args, kwargs)
        assert (found is MISS) == (expected is MISS)
        assert found is MISS or list(map(id, found)) == list(map(id, expected))
    del found
    assert [sys.getrefcount(obj) for obj in watched] == counts
    return expected is not MISS


@pytest.fixture(autouse=True, params=["tags", "no tags"])
def with_and_without_tags(request, monkeypatch):
    if request.param == "no tags":
        monkeypatch.setattr(dicts, "has_tags", lambda: False)


class Plain:
    pass


class Other:
    pass


class Slotted:
    __slots__ = ("field",)


def test_items_of_lists_and_tuples():
    native = entry(r.Items((A, B), X), shown=(B, A))
    pair = collections.namedtuple("pair", "a b")
    assert all(hits(native, made) for made in ([Plain(), 1], (Plain(), 2), pair(Plain(), 3)))
    assert not hits(native, [1]) and not hits(native, (1, 2, 3)) and not hits(native, [1, 2], 3)


def test_keywords_are_entries():
    native = entry(r.Entries((A,), (B,), r.KWARGS), r.Equals(A, "a"), shown=(B,))
    assert hits(native, 0, a=Plain())
    assert not hits(native, 0) and not hits(native, 0, b=1) and not hits(native, 0, a=1, b=1)


def test_entries_follow_a_dict_as_it_changes():
    native = entry(r.Entries((A, B), (C, D), X), r.Equals(A, "a"), r.Is(C, None), shown=(B, D))
    table = collections.OrderedDict(a=None, b=Plain())
    assert hits(native, table)
    table["b"] = Plain()
    assert hits(native, table)
    table["a"] = 1
    assert not hits(native, table)
    assert hits(native, {"a": None, "c": Plain()}) and not hits(native, {"c": 1, "a": None})


@pytest.mark.parametrize("unwatched", [0, 50])
def test_fields_are_present_and_absent(unwatched):
    watched = frozenset("abcdefgh")
    native = entry(r.Fields((A, B), X, ("a", "b"), watched), r.Equals(B, 1.5), shown=(A,))
    table = {"a": Plain(), "b": 1.5, "z": 0} | dict.fromkeys(range(unwatched))
    assert hits(native, table)
    for key, value, expected in [("a", Plain(), True), ("b", 2.5, False), ("b", 1.5, True)]:
        table[key] = value
        assert hits(native, table) == expected
    table["h"] = None
    assert not hits(native, table)
    del table["h"], table["a"]
    assert not hits(native, table)


def test_what_can_change_within_an_unchanged_dict_is_checked_again():
    loads = r.Fields((A, B), X, ("a", "b"), frozenset("ab"))
    native = entry(loads, r.TypeIs(A, Plain), r.Equals(B, (1, [2])))
    table = {"a": Plain(), "b": (1, [2])}
    assert hits(native, table)
    table["a"].__class__ = Other
    assert not hits(native, table)
    table["a"].__class__ = Plain
    table["b"][1].append(3)
    assert not hits(native, table)


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("make", [Plain, lambda: type("T", (), {}), lambda: types.ModuleType("m")])
def test_a_namespace_sees_assignments(make, known):
    owner = make()
    loads = r.Namespace(A, Y if known else X), r.Fields((B,), A, ("a",), frozenset("a"))
    native = entry(r.Known(Y, owner), *loads, shown=(A, B))
    assert not hits(native, owner)
    for _ in range(100):
        owner.a = Plain()
        assert hits(native, owner)


def test_the_namespace_of_a_builtin_class():
    assert hits(entry(r.Namespace(A, X), shown=(A,)), dict)


def test_attributes_may_be_absent():
    owner, cell, weight = Slotted(), types.CellType(), torch.ones(1, requires_grad=True)
    descriptors = Slotted.field, types.CellType.cell_contents, torch.Tensor.grad
    loads = map(r.Attribute, (A, B, C), (X, Y, Z), descriptors)
    native = entry(*loads, arguments=(X, Y, Z), shown=(A, B, C))
    assert native((owner, cell, weight), {}) == (r.ABSENT, r.ABSENT, None)
    owner.field, cell.cell_contents, weight.grad = Plain(), Plain(), torch.ones(1)
    assert hits(native, owner, cell, weight)


def test_an_error_in_a_guard_is_a_miss_but_an_interrupt_is_not():
    native = entry(r.Apply(A, divmod, (X, Y)), r.Equals(A, (3, 1)), arguments=(X, Y))
    assert hits(native, 7, 2) and not hits(native, 7, 0)
    with pytest.raises(KeyboardInterrupt):
        entry(r.Apply(A, interrupt, ()))((0,), {})


def interrupt():
    raise KeyboardInterrupt


VALUES = [0, 1, True, 1.0, 0.0, -0.0, float("nan"), 2**80, "a", (1, 2), [1, 2], None, torch.int8]


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_equality_is_of_exact_types_and_bits(value):
    native = entry(r.Equals(X, value))
    assert [hits(native, other) for other in VALUES] == [other is value for other in VALUES]


def test_equality_is_not_identity():
    assert hits(entry(r.Equals(X, 2**80)), int(str(2**80)))
    assert hits(entry(r.Equals(X, float("nan"))), float("nan"))


def test_identity_and_type():
    one, two = Plain(), Plain()
    native = entry(r.Is(X, one), r.TypeIs(Y, Plain), r.Same(Y, Z), arguments=(X, Y, Z))
    assert hits(native, one, two, two)
    assert not any(hits(native, *args) for args in [(two,) * 3, (one, 1, 1), (one, one, two)])


def test_distinct_objects_in_any_order():
    slots, chance = tuple(range(20, 80)), random.Random(0)
    native, objects = entry(r.Distinct(slots), arguments=slots), [Plain() for _ in slots]
    for _ in range(30):
        chance.shuffle(objects)
        assert hits(native, *objects)
        assert not hits(native, chance.choice(objects[1:]), *objects[1:])


def guard(slot, like):
    return r.TensorIs(slot, type(like), Type.of(like), like.requires_grad, like.is_inference())


def tensors():
    def ones(dtype=torch.float32):
        return torch.ones(2, 1, 3, dtype=dtype)

    with torch.inference_mode():
        inference = ones()
    return [
        *(ones(dtype) for dtype in (torch.float32, torch.int32, torch.bfloat16, torch.complex64)),
        inference,
        ones().requires_grad_(),
        torch.nn.Parameter(ones()),
        ones().to("meta"),
        ones().as_strided((2, 1, 3), (3, 1, 1)),
        ones().as_strided((2, 1, 3), (1, 3, 2)),
        ones()[:1],
        ones()[:, 0],
        torch.ones(()),
        torch.ones(0),
        torch.ones(1, 1, 1, 1, 1, 2, 2),
        torch.ones(1, 1, 1, 1, 1, 2, 2).mT,
    ]


def test_a_tensor_guard_tells_every_type_from_every_other():
    for index, like in enumerate(tensors()):
        native = entry(guard(X, like))
        assert [i for i, other in enumerate(tensors()) if hits(native, other)] == [index]


def test_a_tensor_guard_wants_a_plain_tensor():
    like = torch.ones(2, dtype=torch.complex64)
    native = entry(guard(X, like))
    zero = torch._efficientzerotensor(2, dtype=like.dtype)
    unusual = [like.conj(), like._neg_view(), like.to_sparse(), zero, None]
    assert hits(native, like) and not any(hits(native, other) for other in unusual)
    wrapped = []
    torch.vmap(lambda x: wrapped.append(native((x,), {})) or x)(like.expand(3, 2))
    assert wrapped == [MISS]


def test_a_tensor_guard_sees_history():
    leaf = torch.ones(2, requires_grad=True)
    native = entry(guard(X, leaf))
    assert hits(native, leaf * 2) and hits(native, leaf[:]) and not hits(native, leaf.detach())


def test_written_tensors_overlap_nothing():
    memory, chance, slots = torch.zeros(120), random.Random(0), tuple(range(20, 26))
    lengths = [4, 1, 0, 8, 3, 5]
    guards = [guard(slot, memory[:length]) for slot, length in zip(slots, lengths)]
    native = entry(*guards, r.Apart(slots[:3], slots[3:]), arguments=slots)
    verdicts = [
        hits(native, *(memory.narrow(0, chance.randrange(40), length) for length in lengths))
        for _ in range(300)
    ]
    assert 30 < sum(verdicts) < 270


def native_program(op):
    x, result = Input(0, Type.of(torch.ones(2))), Returned(Type.of(torch.ones(2)))
    step = Call(Node(op, (), ()), (Ref(x, x.type),), {}, (result,))
    return compile_plan(Plan((x,), (step,), (Ref(result, result.type),), 0, (), {}))


def python_program(op):
    return lambda x: [op(x)]


def around(program, *after):
    options = {"inputs": (X,), "outputs": (A,), "after": after, "shown": (X, A)}
    return entry(guard(X, torch.ones(2)), program=program, **options)


@pytest.fixture(params=[native_program, python_program])
def program(request):
    return request.param


def test_effects_follow_the_program_and_nothing_is_kept(program):
    log, given = [], torch.ones(2)
    effects = r.Pack(B, list, (A,)), r.Apply(C, log.append, (B,)), r.Apply(D, bump_versions, (X,))
    native = around(program(torch.neg), *effects)
    same, negated = native((given,), {})
    assert same is given and given._version == 1
    assert negated.tolist() == [-1, -1] and log.pop()[0] is negated
    alive = [weakref.ref(given), weakref.ref(negated)]
    del given, same, negated
    assert [tensor() for tensor in alive] == [None, None]


def test_an_exit_has_no_effects(program):
    def leave(_):
        raise Exit

    log = []
    assert around(program(leave), r.Apply(B, log.append, (A,)))((torch.ones(2),), {}) is EXITED
    assert not log


def test_errors_in_effects_and_interrupts_in_programs_propagate(program):
    with pytest.raises(TypeError, match="not subscriptable"):
        around(program(torch.neg), r.Apply(B, lambda: len[0], ()))((torch.ones(2),), {})
    with pytest.raises(KeyboardInterrupt):
        around(program(lambda _: interrupt()))((torch.ones(2),), {})


def test_misuse_is_an_error():
    with pytest.raises(TypeError, match="a tuple and a dict"):
        entry().call([0], {})
    with pytest.raises(TypeError, match="number of outputs"):
        around(lambda x: [])((torch.ones(2),), {})
    with pytest.raises(ValueError, match="does not guard input 0"):
        entry(inputs=(X,), outputs=(A,), program=native_program(torch.neg))


def test_an_int_input_has_64_bits():
    native = entry(r.TypeIs(X, int), inputs=(X,), program=lambda n: ())
    assert [native((n,), {}) for n in (-(2**63), 2**63)] == [(), MISS]


def test_slots_outlive_an_effect_that_drops_them():
    table = {"a": [1, 2]}
    native = entry(r.Entries((A,), (B,), X), after=(r.Apply(C, dict.clear, (X,)),), shown=(B,))
    assert native((table,), {}) == ([1, 2],) and not table


def test_a_nested_call_has_its_own_slots():
    def nest(n):
        return [n and native((n - 1,), {})]

    native = entry(inputs=(X,), outputs=(A,), program=nest, shown=(X, A))
    assert native((2,), {}) == (2, (1, (0, 0)))


def test_another_thread_may_replace_what_is_loaded():
    table, done = {"a": [0]}, threading.Event()
    native = entry(
        r.Entries((A,), (B,), X),
        r.Apply(C, done.wait, (Y,)),
        r.Items((D,), B),
        arguments=(X, Y),
        shown=(D,),
    )

    def churn():
        while not done.wait(1e-5):
            table["a"] = [str(random.random())]

    worker = threading.Thread(target=churn)
    worker.start()
    found = [native((table, 1e-5), {})[0] for _ in range(200)]
    done.set()
    worker.join()
    assert all(0 <= float(text) < 1 for text in found) and len(set(found)) > 1


def test_an_entry_that_knows_its_owner_is_collected():
    owner = Plain()
    owner.call = entry(r.Known(A, owner), shown=(A,)).call
    assert owner.call((0,), {}) == (owner,)
    alive = weakref.ref(owner)
    del owner
    gc.collect()
    assert alive() is None


def test_a_new_number_at_the_address_of_the_last_is_seen():
    row = [float("1.5")]
    native = entry(r.Known(Y, row), r.Items((A,), Y), r.Equals(A, 1.5))
    assert native((0,), {}) == ()
    row[0] = None
    row[0] = float("2.5")
    assert native((0,), {}) is MISS


@pytest.mark.parametrize("seed", range(8))
def test_guards_follow_any_changes_to_nested_state(seed):
    """What is remembered between calls must never outlive what it was found from."""
    chance = random.Random(seed)
    steps, places, slots = [], [], iter(range(RESULT + 1, 500))

    def shape(slot, depth):
        """Add the guards for a random structure, and give what makes one."""
        if not depth:
            steps.append(chance.choice([r.Equals(slot, 1.5), r.TypeIs(slot, float)]))
            return lambda: float("1.5")
        kind = chance.choice([list, dict, Plain, Slotted, types.CellType])
        out, inner = next(slots), next(slots)
        steps.append(r.TypeIs(slot, kind))
        steps.extend(
            {
                list: [r.Items((out,), slot)],
                dict: [r.Fields((out,), slot, ("field",), frozenset(["field", "more"]))],
                Plain: [r.Namespace(inner, slot), r.Entries((next(slots),), (out,), inner)],
                Slotted: [r.Attribute(out, slot, Slotted.field)],
                types.CellType: [r.Attribute(out, slot, types.CellType.cell_contents)],
            }[kind]
        )
        if chance.random() < 0.2:  # a step that runs at each call
            steps.append(r.Apply(given := next(slots), lambda thing: thing, (out,)))
            out = given
        places.append(out)
        child = shape(out, depth - 1)
        return lambda: put(kind(), child())

    def put(holder, thing):
        if type(holder) is list:
            holder[:] = [thing]
        elif type(holder) is dict:
            holder["field"] = thing
        else:
            setattr(holder, "cell_contents" if type(holder) is types.CellType else "field", thing)
        return holder

    def path(holder):
        found = []
        while type(holder) is not float:
            found.append(holder)
            if type(holder) in (list, dict):
                holder = holder[0 if type(holder) is list else "field"]
            else:
                holder = holder.cell_contents if type(holder) is types.CellType else holder.field
        return [*found, holder]

    make = shape(X, 6)
    native, root = entry(*steps, shown=tuple(places)), make()
    for _ in range(150):
        depth = chance.randrange(6)
        holder, old = path(root)[depth : depth + 2]
        put(holder, chance.choice([2.5, None, [], {}, Plain(), Other()]))
        if chance.random() < 0.5:
            hits(native, root)
        if chance.random() < 0.7:
            del old  # so that its address is free for the next
            old = path(make())[depth + 1]
        put(holder, old)
        assert hits(native, root)
