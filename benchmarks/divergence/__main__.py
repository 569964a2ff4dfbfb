"""Whether the audit callback names the layer in which a run diverges, and what it costs a healthy run."""

import argparse
import functools

from benchmarks.divergence import attribution, overhead
from benchmarks.timing import add_devices_argument, print_report

parser = add_devices_argument(argparse.ArgumentParser(description=__doc__))
parser.add_argument("part", choices=("faults", "healthy", "resnet", "transformer", "wide-transformer"))
parser.add_argument("--data", help="for `resnet`, a CIFAR-10 directory, as for `lightning-spectral fit --data.root`")
parser.add_argument("--seeds", type=int, default=3, help="for `faults` and `healthy`")
parser.add_argument("--steps", type=int, default=1000, help="for the timed fits")
arguments = parser.parse_args()
if arguments.part == "resnet" and not arguments.data:
    parser.error("`resnet` needs --data.")
if arguments.part in ("faults", "healthy"):
    measure_rows = attribution.measure_fault_rows if arguments.part == "faults" else attribution.measure_healthy_rows
    for row in measure_rows(arguments.seeds):
        print(row, flush=True)
else:
    settings = {"network": arguments.part, "data_root": arguments.data, "step_count": arguments.steps}
    print_report(functools.partial(overhead.measure_rows, **settings), arguments.devices)
