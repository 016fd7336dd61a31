"""Results as Markdown tables, JSON and a chart."""

import json
import os
import platform
import re
from importlib.metadata import distributions
from pathlib import Path

from bench.contenders import CONTENDERS, LOOP, OURS, PEERS


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def verdict(passed):
    return "pass" if passed else "**FAIL**"


def figures(result, key="rate"):
    return {name: entry[key] for name, entry in result["contenders"].items() if key in entry}


def best_peer(values, best=max):
    return best((name for name in values if name in PEERS), key=values.get, default=None)


def ratio_to_best(values, best=max):
    peer = best_peer(values, best)
    return values[OURS] / values[peer] if peer and OURS in values else None


def summary_table(results):
    header = ["Workload", "shmloader, samples/s", "Best peer", "Its samples/s", "Ratio", "Floor", "Result"]
    rows = []
    for name, result in results.items():
        rates = figures(result)
        peer, ratio = best_peer(rates), ratio_to_best(rates)
        outcome = [f"{ratio:.2f}", result["floor"], verdict(ratio >= result["floor"])] if ratio else ["-"] * 3
        rows.append([name, _rate(result, OURS), peer or "-", _rate(result, peer), *outcome])
    return table(header, rows)


def rates_table(results):
    names = [name for name in CONTENDERS if any(name in result["contenders"] for result in results.values())]
    rows = [[workload, *(_rate(result, name) for name in names)] for workload, result in results.items()]
    return table(["Samples/s", *names], rows)


def cost_table(results):
    """Shmloader's CPU time for a batch. A serial part is the ceiling once the workers outrun it."""
    header = ["CPU µs a batch", "Caller", "Coordinator", "Workers", "Workers that the caller can take"]
    header += ["Workers that the coordinator can feed", "Shared MiB", "Limit, MiB"]
    rows = []
    for name, result in results.items():
        if "rate" in (ours := result["contenders"].get(OURS, {})):
            caller, coordinator, workers = (
                ours[f"{role}_us"] for role in ("caller", "coordinator", "workers")
            )
            ceilings = f"{workers / caller:.0f}", f"{workers / coordinator:.0f}"
            memory = f"{ours['memory'] / 2**20:,.0f}", f"{ours['memory_limit'] / 2**20:,.0f}"
            rows.append(
                [name, f"{caller:,.1f}", f"{coordinator:,.1f}", f"{workers:,.1f}", *ceilings, *memory]
            )
    return table(header, rows) if rows else ""


def errors(results):
    return "\n".join(
        f"- **{name} failed on {workload}**: {entry['error']}"
        for workload, result in results.items()
        for name, entry in result["contenders"].items()
        if "error" in entry
    )


def _rate(result, name):
    entry = result["contenders"].get(name)
    return "-" if entry is None else "**error**" if "error" in entry else f"{entry['rate']:,.0f}"


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {package.name: package.version for package in distributions()}
    versions = [
        f"{name} {installed[name]}" for name in ("numpy", "torch", "grain", "spdl") if name in installed
    ]
    cpu = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return ", ".join([cpu, f"Python {platform.python_version()}", *versions])


def write(folder, name, results, sections):
    folder.mkdir(parents=True, exist_ok=True)
    text = "\n\n".join(filter(None, [*sections, machine()])) + "\n"
    (folder / f"{name}.md").write_text(text)
    (folder / f"{name}.json").write_text(json.dumps({"machine": machine(), "results": results}, indent=1))
    print(text)


def chart(path, results):
    """A panel of bars for each workload, with whiskers from the slowest round to the fastest."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    across = min(len(results), 3 if len(results) < 10 else 4)
    down = -(-len(results) // across)
    bars = max(len(result["contenders"]) for result in results.values())
    figure = Figure(figsize=(4.6 * across, (0.5 + 0.26 * bars) * down + 0.4), layout="constrained")
    figure.suptitle("Samples a second, with two workers (the loop has none)")
    for number, (workload, result) in enumerate(results.items(), 1):
        axes, rates = figure.add_subplot(down, across, number), figures(result)
        rounds = [[r["rate"] for r in result["contenders"][name]["rounds"]] for name in rates]
        whiskers = [
            [abs(end(r) - rate) for r, rate in zip(rounds, rates.values(), strict=True)] for end in (min, max)
        ]
        colors = [{OURS: "#1f6feb", LOOP: "#d8dee4"}.get(name, "#8c959f") for name in rates]
        drawn = axes.barh(
            list(rates), list(rates.values()), xerr=whiskers, color=colors, error_kw={"lw": 0.7}
        )
        axes.bar_label(
            drawn, [EngFormatter()(float(f"{rate:.3g}")) for rate in rates.values()], padding=3, fontsize=9
        )
        axes.set_title(workload, loc="left", fontweight="bold", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.25)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
