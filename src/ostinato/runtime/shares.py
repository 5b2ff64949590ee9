"""Divides a kernel's tasks among workers by the speed that each has lately shown on that kernel.

Cores differ: some are of a slower kind, and some share their units with another program. Each
worker still gets one run of tasks, so it packs an operand only once and needs no atomic operation.
"""

from ostinato._torch.tensor_abi import WORD
from ostinato.cpu.builder import Builder, Value, f64, i64, pointer
from ostinato.runtime.capi.python import reserve

#: The most workers that one launch has.
MOST_WORKERS = 1024
#: A worker's record: its first task, and the nanoseconds that its run took. The next ends its run.
BEGIN, SPENT, RECORD = range(3)

_LEADS = "ostinato.leads"
# Kernels whose addresses collide share an entry, which costs only speed.
_ENTRY_BITS, _MOST_WEIGHED = 8, 32
# For each kernel and worker, by what fraction that worker is faster than the mean.
reserve(_LEADS, (_MOST_WEIGHED << _ENTRY_BITS) * WORD)
_MIXING = 0x61C8864680B583EB
_LEAST_TASKS = 4  # for each worker; with fewer, to move one would overshoot
# The part of a new timing that counts, and the most that one can show. So a worker that loses its
# core once does not lose its share.
_NEWNESS, _MOST_LEAD = 0.25, 0.4
# A run that takes longer than so many times another's, and so many nanoseconds, was interrupted.
_MOST_SLOWER, _LEAST_PAUSE = 2, 200_000


class Shares:
    """The runs of tasks for one launch, as `records`. Unless it `may_weigh`, they are equal."""

    def __init__(
        self, b: Builder, kernel: Value, tasks: Value, workers: Value, may_weigh: Value
    ) -> None:
        self._b, self._tasks = b, tasks
        entry = ((kernel + tasks) * _MIXING).lshr(64 - _ENTRY_BITS)
        self._leads = b.symbol(_LEADS).to(pointer(f64)) + entry * _MOST_WEIGHED
        is_weighed = (workers > 1) & (workers <= _MOST_WEIGHED) & (tasks >= _LEAST_TASKS * workers)
        self._weighed = b.select(may_weigh & is_weighed, workers, 0)
        self.records = b.stack(i64, RECORD * (MOST_WORKERS + 1))
        with b.loop(workers + 1) as worker:
            self._record(worker)[BEGIN] = worker * tasks // workers
            self._record(worker)[SPENT] = 0
        self._weigh()

    def _record(self, worker: Value) -> Value:
        return self.records + RECORD * worker

    def _weigh(self) -> None:
        # Another launch may change the leads meanwhile, so each is read once.
        b, total = self._b, self._b.variable(0.0)
        before = b.stack(f64, _MOST_WEIGHED)
        with b.loop(self._weighed) as worker:
            before[worker] = total.value
            total.value += 1 + self._leads[worker]
        with b.loop(self._weighed) as worker:
            begin = before[worker] / total.value * self._tasks.to(f64) + 0.5
            self._record(worker)[BEGIN] = begin.to(i64)

    def learn(self) -> None:
        """Move the leads towards what the workers have just shown, if each ran its own share."""
        b, total, is_whole = self._b, self._b.variable(0.0), self._b.variable(True)

        def speed(worker: Value) -> Value:
            own = self._record(worker)
            return (own[RECORD + BEGIN] - own[BEGIN]).to(f64) / own[SPENT].to(f64)

        with b.loop(self._weighed) as worker:
            is_whole.value &= self._record(worker)[SPENT] > 0
            total.value += speed(worker)
        with b.when(is_whole.value), b.loop(self._weighed) as worker:
            shown = speed(worker) * self._weighed.to(f64) / total.value - 1
            shown = b.min(b.max(shown, -_MOST_LEAD), _MOST_LEAD)
            self._leads[worker] += (shown - self._leads[worker]) * _NEWNESS

    def time_alone(self) -> Value:
        """Return how long all the tasks would have taken the first worker.

        Its time counts only up to a bound from the second's, in case it lost its core meanwhile.
        """
        b, first, second = self._b, self.records, self.records + RECORD
        spent = b.min(first[SPENT], _MOST_SLOWER * second[SPENT] + _LEAST_PAUSE)
        # The second has no time if the pool gave too few threads, and the first did its tasks.
        return b.select(second[SPENT] > 0, spent * self._tasks // second[BEGIN], first[SPENT])
