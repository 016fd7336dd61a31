"""What `tune` found, as a table and as a plot."""

import os
import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from shmloader.checks import format_bytes
from shmloader.errors import ConfigError
from shmloader.stats import table
from shmloader.tuning.trial import Trial

CLOSE = 0.9
"""The share of the highest rate that counts as just as good."""


@dataclass(frozen=True, repr=False)
class Tuning:
    """The trials of `tune`, by worker count. It prints as a table."""

    trials: list[Trial]

    @property
    def best(self) -> int:
        """The smallest worker count with 90% of the highest rate."""
        return self._best_trial().workers

    @property
    def table(self) -> str:
        rows = [
            [
                str(trial.workers),
                _rate(trial),
                f"{trial.waiting:.0%}",
                format_bytes(trial.memory),
                "<- best" * (trial.workers == self.best),
            ]
            for trial in self.trials
        ]
        return table([["workers", "samples/s", "waiting", "memory", ""], *rows])

    def __repr__(self) -> str:
        lines = [f"Best: num_workers={self.best}, the fewest with {CLOSE:.0%} of the highest rate."]
        if limit := self.trials[-1].bottleneck:
            lines.append(f"Bottleneck at {self.trials[-1].workers}: {limit.name}. {limit.remedy}")
        if any(trial.is_estimate for trial in self.trials):
            lines.append(
                "~ marks an estimate from the tasks' timings, where too few batches or windows came."
            )
        return "\n".join([self.table, "", *(textwrap.fill(line, 110) for line in lines)])

    def as_dict(self) -> dict[str, Any]:
        return {"best": self.best, **asdict(self)}

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw rate, waiting and memory by worker count. The file's format follows its suffix."""
        figure, best = new_figure(), self._best_trial()
        labels = [str(trial.workers) for trial in self.trials]
        colors = ["#d95f02" if trial is best else "#8da0b6" for trial in self.trials]
        rate, waiting, memory = figure.subplots(3, sharex=True, height_ratios=[2, 1, 1])
        for axes, name, bars in (
            (rate, "samples/s", [(t.rate, _rate(t)) for t in self.trials]),
            (waiting, "waiting, %", [(100 * t.waiting, f"{t.waiting:.0%}") for t in self.trials]),
            (memory, "memory, MiB", [(t.memory / 2**20, f"{-(-t.memory >> 20):,}") for t in self.trials]),
        ):
            heights, texts = zip(*bars, strict=True)
            axes.bar_label(axes.bar(labels, heights, 0.6, color=colors), texts, padding=2, fontsize=9)
            axes.set_ylabel(name)
            axes.yaxis.set_major_formatter("{x:,.10g}")
            axes.margins(y=0.2)
            axes.spines[["top", "right"]].set_visible(False)
        enough = CLOSE * max(trial.rate for trial in self.trials)
        rate.axhline(
            enough, color="#555555", linestyle=":", zorder=0, label=f"{CLOSE:.0%} of the highest rate"
        )
        rate.legend(loc="upper left", frameon=False, borderaxespad=0)
        rate.set_title(f"Best: num_workers={best.workers}")
        waiting.set(ylim=(0, 125), yticks=[0, 50, 100])
        memory.set_xlabel("num_workers")
        figure.align_ylabels()
        figure.savefig(path, dpi=120)

    def _best_trial(self) -> Trial:
        highest = max(trial.rate for trial in self.trials)
        return next(trial for trial in self.trials if trial.rate >= CLOSE * highest)


def new_figure() -> Any:
    """One that needs no display, and leaves the user's pyplot alone."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("a plot needs matplotlib: pip install 'shmloader[plot]'") from None
    return Figure(figsize=(7.5, 6.5), layout="constrained")


def _rate(trial: Trial) -> str:
    return "~" * trial.is_estimate + f"{trial.rate:,.{int(trial.rate < 100)}f}"
