"""A plan's figures as the sentences and tables that both the terminal and the page show."""

from typing import NamedTuple

from meshformer.io.units import counted, in_bytes, in_flops, in_seconds
from meshformer.planning import words
from meshformer.planning.costs import Plan
from meshformer.planning.duration import Duration

CAVEAT = (
    "Times and memory are estimates, which have never been checked on a real GPU or TPU. They "
    "assume rows without padding, and leave out compiling, evaluations, checkpoints and "
    "restarts. Time a short run before you book a long one."
)


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def _rounded(value: float) -> str:
    """Three significant digits, without an exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:.12f}".rstrip("0").rstrip(".")


def _amount(value: float, unit: str) -> str:
    number = _rounded(value)
    return f"{number} {unit}" if number == "1" else f"{number} {unit}s"


def in_tokens(count: int) -> str:
    for size, word in [(10**12, "trillion"), (10**9, "billion"), (10**6, "million")]:
        if count >= size:
            return f"{count / size:,g} {word} tokens"
    return counted(count, "token")


def days(duration: Duration) -> str:
    """The duration in days, or in a smaller unit if it is under one day."""
    for seconds, unit in [(86400, "day"), (3600, "hour"), (60, "minute")]:
        if duration.seconds >= seconds:
            return _amount(duration.seconds / seconds, unit)
    return _amount(duration.seconds, "second")


def device_hours(plan: Plan, duration: Duration) -> str:
    unit = "GPU-hour" if plan.hardware.platform == "gpu" else "device-hour"
    return _amount(duration.device_hours, unit)


def speed(plan: Plan) -> str:
    tokens = f"{rate:,.0f} tokens/s, " if (rate := plan.tokens_per_second) else ""
    return f"{tokens}{plan.share_of_peak:.0%} of peak FLOP/s"


def verdict(plan: Plan) -> str:
    return f"{in_bytes(plan.missing)} is missing" if plan.missing else "it fits"


def step(plan: Plan) -> dict[str, str]:
    """What a training step consists of, as texts by their labels."""
    flops, time, choice = plan.flops, plan.time, plan.choice
    batch = [counted(plan.tokens, "token")] if plan.tokens else []
    if choice.num_microbatches > 1:
        batch.append(f"in {choice.num_microbatches:,} microbatches")
    work = [in_flops(flops.total)]
    if flops.repeated:
        work.append(f"{in_flops(flops.repeated)} of it repeated on other devices")
    if flops.recomputed:
        work.append(f"{in_flops(flops.recomputed)} of it recomputed to save memory")
    times = f"{in_seconds(time.compute)} of computing"
    if time.collectives:
        times += f" and {in_seconds(time.collectives)} of communication"
    if time.overlapped:
        times += f", which overlap for {in_seconds(time.overlapped)}"
    texts = {
        "batch": ", ".join(batch),
        "work": ", ".join(work),
        "step time": f"an estimated {in_seconds(plan.seconds)}: {times}",
        "speed": speed(plan),
    }
    return {label: text for label, text in texts.items() if text}


def memory_table(plan: Plan) -> Table:
    at_peak, most = plan.memory.at_peak, plan.memory.most
    rows = [
        [name, in_bytes(at_peak[k]), in_bytes(most[k])] for k, name in words.KINDS_OF_MEMORY.items()
    ]
    return Table(["", "at the step's peak", "most at any time"], rows)


def collectives_table(plan: Plan) -> Table:
    rows = [
        [
            ", ".join(group.axes),
            words.COLLECTIVES.get(group.kind, group.kind),
            f"{group.count:,}",
            in_bytes(group.bytes),
            in_seconds(group.seconds),
        ]
        for group in plan.collectives
    ]
    return Table(["along", "collective", "calls", "from each device", "time"], rows)


def ranking(plan: Plan) -> str:
    """The figures by which a search ranks a layout."""
    lack = f", {in_bytes(plan.missing)} too much" if plan.missing else ""
    time = f"{in_seconds(plan.seconds)} a step ({speed(plan)})"
    return f"{time}, {in_bytes(plan.memory.peak)} a device{lack}"
