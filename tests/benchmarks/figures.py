import inspect
import statistics
import time
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Figure:
    """With a baseline the target is a ratio; without one it is an amount."""

    measure: str
    unit: str
    evex: float
    baseline: float | None = None
    target: float | None = None

    def as_row(self):
        judged = self.evex if self.baseline is None else self.evex / self.baseline
        baseline, ratio = ("", "") if self.baseline is None else (self._amount(self.baseline), f"{judged:.2f}")
        target = (
            "" if self.target is None else self._amount(self.target) if self.baseline is None else f"{self.target:.2f}"
        )
        verdict = "" if self.target is None else "met" if judged <= self.target else "**missed**"
        return f"| {self.measure} | {self._amount(self.evex)} | {baseline} | {ratio} | {target} | {verdict} |"

    def _amount(self, value):
        return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"


async def result_of(action):
    value = action()
    return await value if inspect.isawaitable(value) else value


def timed(action):
    """The action, made to return how many milliseconds it took."""

    async def timing():
        began = time.perf_counter()
        await result_of(action)
        return (time.perf_counter() - began) * 1000

    return timing


async def in_turn(rounds, *actions):
    """The median of what each action returns. They take turns, in alternating order, after one round of warming up."""
    samples = {action: [] for action in actions}
    for number in range(rounds + 1):
        for action in actions[:: -1 if number % 2 else 1]:
            samples[action].append(await result_of(action))
    return [_median(values[1:]) for values in samples.values()]


def _median(values):
    return (
        tuple(map(statistics.median, zip(*values, strict=True)))
        if isinstance(values[0], tuple)
        else statistics.median(values)
    )


def cpu_sec(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def resident_mb(pid):
    return psutil.Process(pid).memory_info().rss / 1e6
