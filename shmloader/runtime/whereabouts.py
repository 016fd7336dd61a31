"""Say where each busy worker is, when the caller has waited too long."""

from itertools import dropwhile, takewhile

from shmloader.plan.failure import is_ours
from shmloader.plan.messages import Report
from shmloader.plan.orders import Assemble, Load, Order, Read
from shmloader.work.job import Job


def describe_stall(seconds: float, report: Report | None, job: Job) -> str:
    lines = [f"no batch came for {seconds:.3g} s."]
    if report is None:
        return f"{lines[0]} The loader's coordinator process is still starting, or has been stopped."
    for worker, (order, idle) in report.busy.items():
        lines.append(f"Worker {worker} is {_doing(order, job)}, and last made progress {idle:.1f} s ago:")
        lines += _user_frames(report.stacks.get(worker, ""))
    if not report.busy:
        lines.append(
            "No worker is at a task" + (": they are importing the source's code:" if report.stacks else ".")
        )
        lines += [frame for stack in report.stacks.values() for frame in _user_frames(stack)]
    return "\n".join(lines)


def _doing(order: Order, job: Job) -> str:
    if isinstance(order, Assemble):
        return f"making batch {order.index}"
    source = job.sources[order.source]
    if isinstance(order, Read):
        return f"reading {source!r}, {source.locate(order.shard, order.start)} or later"
    return f"decoding {source.locate(None, order.starts[0])}" if isinstance(order, Load) else f"in {source!r}"


def _user_frames(dump: str) -> list[str]:
    """The main thread's frames from faulthandler's dump, innermost last, from the user's outermost on."""
    lines = [line for line in dump.rpartition("call first")[2].splitlines() if line.startswith('  File "')]
    frames = list(takewhile(lambda line: "shmloader/runtime/" not in line, lines))[::-1]
    frames = [frame for frame in frames if "<frozen importlib" not in frame]
    return list(dropwhile(lambda frame: is_ours(frame.split('"')[1]), frames)) or frames
