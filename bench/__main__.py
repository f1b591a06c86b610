"""Time towercore beside its peers, and print a Markdown table.

A ratio is the fastest peer's time over towercore's. The share of the limit is the time of a bare
C loop over as many bytes, over towercore's. The exit status is 1 if a row fails or gives another
result than a peer; a missed target is only marked.
"""

import argparse
import sys
import traceback
from dataclasses import replace

from bench import report, tables
from bench.contest import Method, measure

THOROUGH = Method(repeats=21, sample_seconds=0.02, row_seconds=10.0)
BRISK = Method(repeats=9, sample_seconds=0.005, row_seconds=0.8)
SMOKE = Method(repeats=1, sample_seconds=0.0, row_seconds=0.0)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    several = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument(
        "--only", metavar="SUBSTRING", help="run the rows whose names hold one of these", **several
    )
    parser.add_argument(
        "--sweep", choices=tables.SWEEPS, help="run these in place of the main table", **several
    )
    parser.add_argument("--figure", metavar="PATH", help="run the sizes sweep too, and draw it")
    parser.add_argument("--smoke", action="store_true", help="one repeat, to see that it runs")
    parser.add_argument("--cold", action="store_true", help="time single calls, each after a pause")
    parser.add_argument("--busy", action="store_true", help="time beside a process that spins")
    options = parser.parse_args()

    chosen = [tables.SWEEPS[name] for name in options.sweep] or [tables.main]
    if options.figure:
        chosen.append(tables.sizes)
    wanted = [text.lower() for text in options.only] or [""]
    rows = [
        (row, THOROUGH if table is tables.main or options.only else BRISK)
        for table in dict.fromkeys(chosen)
        for row in table()
        if any(text in row.name.lower() for text in wanted)
    ]
    if not rows:
        parser.error(f"no row's name holds any of {options.only}")
    if options.figure and not any(row.point for row, _ in rows):
        parser.error("--only leaves nothing for --figure to draw")

    print(report.machine(), report.HEADER, sep="\n\n", flush=True)
    results = []
    for row, method in rows:
        try:
            chosen_method = SMOKE if options.smoke else method
            score = measure(row, replace(chosen_method, cold=options.cold, busy=options.busy))
        except Exception as error:
            traceback.print_exc()
            print(f"| {row.name} | **failed**: {type(error).__name__} | | | | | |", flush=True)
        else:
            results.append((row, score))
            print(report.line(row, score), flush=True)
    points = [(row, score) for row, score in results if row.point]
    if options.figure and points:
        report.draw(points, options.figure)
    return int(len(results) < len(rows))


if __name__ == "__main__":
    sys.exit(main())
