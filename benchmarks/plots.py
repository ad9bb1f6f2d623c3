"""The two plots in the docs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmarks import speed
from benchmarks.results import Record


def _figure(columns: int) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * columns, 4), layout="constrained")
    return figure, figure.subplots(1, columns, squeeze=False)[0]


def time_against_memory(machines: list[list[Record]], path: Path) -> None:
    figure, panels = _figure(len(machines))
    workload = "llama"
    for axes, records in zip(panels, machines, strict=True):
        runs = [record for record in records if record["workload"] == workload]
        for run in runs:
            peer = speed.inductor_beside(run, runs)
            if peer is None:
                continue
            point = (
                run["peak_bytes"] / peer["peak_bytes"],
                speed.step_time(run) / speed.step_time(peer),
            )
            ours = run["variant"].startswith("rmm")
            label = run["variant"].replace("memory_", "").replace("sketch=", "").replace(",", ",\n")
            axes.plot(*point, "o" if ours else "s", color="tab:blue" if ours else "dimgray")
            side = {"ha": "right" if ours else "left", "va": "center"}
            axes.annotate(
                label, point, (-6 if ours else 6, 0), textcoords="offset points", fontsize=8, **side
            )
        axes.set(xlabel="peak memory / Inductor's", ylabel="step time / Inductor's", xlim=(0, 1.6))
        axes.set_title(f"{workload}: {runs[0]['hardware'] if runs else ''}", fontsize=10)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def variances(records: list[Record], path: Path) -> None:
    figure, (axes,) = _figure(1)
    labels = {
        "gaussian": "the paper's Gaussian, ratio 4",
        "between_batches": "between batches",
        "minibatch": "minibatch (Lemma 1)",
        "importance": "importance, ratio 4",
    }
    for record in [record for record in records if len(record.get("curve", ())) > 1][-1:]:
        for key, label in labels.items():
            steps, values = zip(
                *((point["step"], point[key]) for point in record["curve"]), strict=True
            )
            axes.semilogy(steps, values, "o-", label=label)
        axes.set(
            xlabel="step",
            ylabel="variance, geometric mean over layers",
            title=f"{record['model']}, {record['task']}",
        )
        axes.legend()
    figure.savefig(path, dpi=100)
