"""A step writes large gradients over those that it replaces, only if nobody could tell."""

import copy
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ostinato
from ostinato.runtime.plans import donations, pauses

WIDTH = 192


class Trainer:
    def __init__(self, model, clip=False, detach=True):
        self.model, self.clip, self.detach = model, clip, detach
        self.optimizer = torch.optim.Adam(model.parameters(), eps=1e-2)

    def step(self, tokens):
        self.optimizer.zero_grad()
        loss = self.model(tokens).square().mean()
        loss.backward()
        if self.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        return loss.detach() if self.detach else loss

    @property
    def grads(self):
        return [each.grad for each in self.model.parameters()]


@pytest.mark.parametrize(
    ("clip", "detach", "sizes"),
    [
        (False, True, [4]),
        (True, True, [4]),
        (False, True, range(3, 10)),
        (False, False, [4]),
        (False, False, range(3, 10)),
    ],
)
def test_a_step_keeps_one_set_of_gradients_and_agrees_with_eager(clip, detach, sizes):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(200, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh())
    eager, ours = Trainer(copy.deepcopy(model), clip), Trainer(model, clip, detach)
    step, addresses = ostinato.jit(ours.step), []
    for n in range(12):
        tokens = torch.randint(200, (sizes[n % len(sizes)],))
        torch.testing.assert_close(step(tokens), eager.step(tokens))
        torch.testing.assert_close(ours.grads, eager.grads)
        addresses.append([grad.data_ptr() for grad in ours.grads])
    assert step.stats.replays >= 5 and addresses[-4:] == addresses[-1:] * 4

    # Eager has dropped its gradients when it raises. A run that exits must have written nothing.
    (entry,) = step._cache.entries
    before = [grad.clone() for grad in ours.grads]
    assert entry.call((torch.full_like(tokens, 200),), {}).name == "EXITED"
    torch.testing.assert_close(ours.grads, before, rtol=0, atol=0)


def settled(body):
    weight = torch.ones(WIDTH, WIDTH, requires_grad=True)
    count = torch.zeros(())

    @ostinato.jit
    def step(x):
        count.add_(1)
        return body(weight, x)

    for _ in range(6):
        step(torch.ones(WIDTH))
    assert step.stats.replays
    return weight, step


def replace(weight, x):
    weight.grad = None
    (weight * x).sum().backward()


def test_a_donor_is_as_good_as_new():
    weight, step = settled(replace)
    address = weight.grad.mul_(2).data_ptr()
    step(torch.full((WIDTH,), 3.0))
    assert weight.grad.data_ptr() == address and weight.grad._version == 0
    assert weight.grad.eq(3).all()


def as_another_gradient(grad):
    other = torch.zeros_like(grad)
    other.grad = grad
    return other


KEEPERS = {
    "itself": (lambda grad: grad, lambda kept: kept),
    "view": (lambda grad: grad[:], lambda kept: kept),
    "detached": (torch.detach, lambda kept: kept),
    "array": (lambda grad: grad.numpy(), torch.tensor),
    "storage": (lambda grad: grad.untyped_storage(), lambda kept: torch.empty(0).set_(kept)),
    "lazy copy": (torch._lazy_clone, lambda kept: kept),
    "another gradient": (as_another_gradient, lambda kept: kept.grad),
    "saved": (
        lambda grad: torch.ones(()).requires_grad_() * grad,
        lambda y: y.grad_fn._saved_other,
    ),
}


def test_a_gradient_that_is_kept_is_never_overwritten():
    weight, step = settled(replace)
    for name, (keep, read) in KEEPERS.items():
        step(torch.ones(WIDTH))
        kept = keep(weight.grad)
        step(torch.full((WIDTH,), 2.0))
        assert read(kept).eq(1).all() and weight.grad.eq(2).all(), name


def test_a_gradient_dies_on_time_and_takes_its_attributes_with_it():
    weight, step = settled(replace)
    alive = weakref.ref(weight.grad)
    step(torch.ones(WIDTH))
    assert alive() is None
    weight.grad.note = 1
    step(torch.ones(WIDTH))
    assert not hasattr(weight.grad, "note")


def test_a_gradient_that_the_call_still_uses_is_no_donor():
    def returning(weight, x):
        old = weight.grad
        replace(weight, x)
        return old

    def reading(weight, x):
        old = torch.zeros_like(weight) if weight.grad is None else weight.grad
        replace(weight, x)
        return old @ weight.grad

    for body, expected in ((returning, 1), (reading, 2 * WIDTH)):
        _, step = settled(body)
        assert step(torch.full((WIDTH,), 2.0)).eq(expected).all()


def test_a_gradient_that_is_written_before_an_exit_is_no_donor():
    def checked(weight, x):
        replace(weight, x)
        return 1 if (weight.grad @ x).sum() > 0 else 0

    weight, step = settled(checked)
    assert step._cache.entries[0].call((torch.zeros(WIDTH),), {}).name == "EXITED"
    assert weight.grad.eq(1).all()


def test_another_thread_gets_no_gradient_that_is_being_overwritten():
    weight, count = torch.ones(1024, 1024, requires_grad=True), torch.zeros(())
    looks, done = [], threading.Event()

    @ostinato.jit
    def step(x):
        count.add_(1)
        replace(weight, x)

    def watch():
        while not done.wait(1e-4):
            if (grad := weight.grad) is not None:
                first = grad[-1, -1].item()
                done.wait(1e-3)
                looks.append((first, grad[-1, -1].item()))
            del grad

    for _ in range(6):
        step(torch.ones(1024))
    watcher = threading.Thread(target=watch)
    watcher.start()
    for n in range(300):
        step(torch.full((1024,), float(n)))
    done.set()
    watcher.join()
    assert step.stats.replays >= 300 and all(first == later for first, later in looks)
    assert weight.grad.eq(299).all()


def test_threads_that_share_a_step_still_take_turns_at_replaying():
    model = nn.Linear(1024, 1024, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    @ostinato.jit
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    x = torch.ones(2, 1024)
    for _ in range(6):
        step(x)
    replays = step.stats.replays
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(step, [x] * 60))
    assert step.stats.replays == replays + 60 and model.weight.eq(-2 * 66).all()


def test_an_interrupt_leaves_the_old_gradients_or_the_new_ones():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))
    count, x = torch.zeros(()), torch.rand(4096, WIDTH)

    @ostinato.jit
    def step(x):
        model.zero_grad()
        model(x).sum().backward()
        count.add_(1)

    def grads():
        return torch.stack([each.grad for each in model.parameters()])

    for _ in range(5):
        step(x)
    plan = step._cache.entries[0].executables[0].plan
    assert donations.choose(plan, 0).step < max(pauses.choose(plan).steps)
    earlier = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for delay in range(2, 32, 6):
            old, doubled = grads(), 2 * x
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, delay / 1000)
                step(doubled)
                while True:
                    pass
            assert torch.equal(grads(), old) or torch.equal(grads(), 2 * old)
            step(x)
    finally:
        signal.signal(signal.SIGVTALRM, earlier)
