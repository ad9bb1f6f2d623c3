"""Step time, saved bytes, peak memory and compile time of each variant, against Inductor.

`--device simulated` takes the workloads at a GPU's size, on a machine that has none: see
docs/gpu.md.
"""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

from benchmarks import pretrained, results, simulated, timing, variants, workloads
from benchmarks.results import Record
from rmm_fx.tables import format_bytes, format_table

# On the simulated device, these columns say so.
_MODELLED = ("step, ms", "speed", "peak")


def step_time(record: Record) -> float:
    return statistics.median(record["step_seconds"])


def compile_time(record: Record) -> float:
    if record.get("simulated"):
        return record["generation_seconds"] + record["kernel_compile_seconds"]
    return record["first_step_seconds"] - step_time(record)


def inductor_beside(record: Record, records: list[Record]) -> Record | None:
    """Inductor's result on the same workload in the same run, unless it failed."""
    wanted = record["run"], record["workload"], "inductor"
    return next((r for r in records if (r["run"], r["workload"], r["variant"]) == wanted), None)


def table(records: list[Record], without: tuple[str, ...] = ()) -> list[list[str]]:
    """A header, and a row for each record. A column that no record fills is left out."""
    rows = [_cells(record, inductor_beside(record, records)) for record in records]
    filled = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    names = [name for name in filled if name not in without]
    modelled = _MODELLED if any(record.get("simulated") for record in records) else ()
    header = [f"simulated {name}" if name in modelled else name for name in names]
    return [header, *([row[name] for name in names] for row in rows)]


def _cells(record: Record, peer: Record | None) -> dict[str, str]:
    """Speed and `less by` are Inductor's figure over the variant's; the shares, the reverse."""
    peak, predicted = record["peak_bytes"], record.get("predicted_peak_bytes")
    compiled = record["variant"] != "eager"
    return {
        "workload": record["workload"],
        "variant": record["variant"],
        "step, ms": f"{1000 * step_time(record):.1f}",
        "speed": f"{step_time(peer) / step_time(record):.2f}x" if peer else "",
        "peak": format_bytes(peak),
        "less by": f"{peer['peak_bytes'] / peak:.2f}x" if peer else "",
        "predicted peak": f"{predicted / peak:.2f}" if predicted else "",
        "saved share": f"{record['saved_bytes'] / peer['saved_bytes']:.2f}" if peer else "",
        "rows kept": f"{kept:.2f}" if (kept := record.get("rows_kept")) else "",
        "launches": str(record.get("launches", "")),
        "compile time": (
            f"{compile_time(record) / compile_time(peer):.2f}" if peer and compiled else ""
        ),
    }


def show(records: list[Record]) -> None:
    if records:
        header, *rows = table(records)
        print(format_table(header, rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=variants.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "workloads", nargs="+", choices=[*workloads.WORKLOADS, *pretrained.WORKLOADS]
    )
    parser.add_argument("--variants", nargs="+", default=["eager", "rmm"], help="besides inductor")
    parser.add_argument("--device", default=results.default_device(), help="cpu, cuda or simulated")
    parser.add_argument("--parallel", type=int, default=1, help="how many variants compile at once")
    parser.add_argument("--data", type=Path, help="as for benchmarks.quality")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, help="add the results to this file of JSON lines")
    arguments = parser.parse_args()
    if arguments.device == simulated.NAME:
        if pretrained.WORKLOADS.keys() & arguments.workloads:
            parser.error("the simulated device has no values, so it takes no pretrained workload")
        try:
            simulated.check()
        except simulated.UnavailableError as error:
            parser.error(str(error))

    names = list(dict.fromkeys(["inductor", *arguments.variants]))
    records = []
    # Only the variants of one workload are compared, so only they need be in memory together.
    for workload in arguments.workloads:
        jobs = [(workload, variant) for variant in names]
        found = timing.measure(
            jobs, arguments.device, arguments.parallel, arguments.rounds, data=arguments.data
        )
        for record in found if arguments.output else ():
            results.append(arguments.output, record)
        records += found
    show(records)
    if len(records) < len(names) * len(arguments.workloads):
        raise SystemExit("some variants failed")


if __name__ == "__main__":
    main()
