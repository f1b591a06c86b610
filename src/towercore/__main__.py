"""``python -m towercore``: print the devices and the build."""

import argparse
import json
from collections.abc import Sequence

from towercore.devices._report import device_report, report_facts


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="towercore",
        description="Print the nodes, cores, devices and libraries that towercore finds here.",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    options = parser.parse_args(arguments)
    print(json.dumps(report_facts(), indent=2) if options.json else device_report())


if __name__ == "__main__":
    main()
