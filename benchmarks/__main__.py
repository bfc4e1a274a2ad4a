"""Runs the benchmarks and prints a table. Every result is checked before it is timed."""

import argparse
import importlib
import pkgutil
import re
from collections.abc import Callable

import benchmarks

from . import harness, machine, report
from .harness import OURS, Effort, Figure, Race
from .report import Row

_FIRST = ("arrays", "loops", "overheads")


def discover() -> dict[str, Callable[[], Race | Figure]]:
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    found = {}
    for name in (*_FIRST, *(name for name in names if name not in (*_FIRST, "__main__"))):
        found |= getattr(importlib.import_module(f"benchmarks.{name}"), "BENCHMARKS", {})
    return found


def measure(name: str, case: Race | Figure, effort: Effort) -> Row:
    if isinstance(case, Figure):
        return Row(name, case.limit, value=case.value, unit=case.unit, detail=case.detail)
    seconds = harness.run(case, effort)
    ours, detail = seconds[OURS], ""
    if case.flops:
        peak = machine.fma_peak(effort)
        detail = f"{case.flops / ours / peak:.0%} of {peak / 1e9:.0f} GFLOP/s FMA peak"
    elif case.bytes:
        peak = machine.copy_bandwidth(case.bytes, effort)
        detail = f"{case.bytes / ours / peak:.0%} of {peak / 1e9:.0f} GB/s copy"
    fastest = min(time for peer, time in seconds.items() if peer != OURS)
    return Row(name, case.target, fastest / ours, seconds, detail=detail, group=case.group)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="run the rows whose names match one of these")
    parser.add_argument("--list", action="store_true", help="print the rows' names and stop")
    parser.add_argument("--quick", action="store_true", help="time one short block of each")
    parser.add_argument("--record", action="store_true", help="update the table and chart in docs/")
    options = parser.parse_args()
    known = discover()
    chosen = [name for name in known if re.search("|".join(options.patterns), name, re.IGNORECASE)]
    if not chosen:
        parser.error("no row matches; --list shows the names")
    if options.list:
        return print(*chosen, sep="\n")
    print(machine.description(), report.heading(), sep="\n")
    rows = []
    for name in chosen:
        try:
            rows.append(measure(name, known[name](), harness.QUICK if options.quick else Effort()))
        except ModuleNotFoundError as error:
            print(f"{name}: skipped, since {error.name} is not installed")
        else:
            print(report.line(rows[-1]), flush=True)
    for row in report.group_means(rows):
        print(report.line(row))
    if options.record:
        report.record(rows, list(known), machine.description())


if __name__ == "__main__":
    main()
