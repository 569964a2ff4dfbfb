"""Every speed ratio in one table. Each part also runs alone, as `python -m benchmarks.NAME`."""

import itertools

from benchmarks import architectures, audit, bounds, kronecker, overhead
from benchmarks.fitting import create_data_parser
from benchmarks.timing import add_devices_argument, print_report

arguments = add_devices_argument(create_data_parser(__doc__)).parse_args()
print_report(
    lambda device: itertools.chain(
        overhead.measure_rows(device, arguments.data),
        architectures.measure_rows(device),
        bounds.measure_rows(device),
        kronecker.measure_rows(device),
        audit.measure_rows(device),
    ),
    arguments.devices,
)
