"""The tables of docs/gpu.md: the time, the work and the accuracy of a step, beside their targets."""

import argparse
import importlib
import sys
import time

import torch

from benchmarks.gpu.runner import print_section

SECTION_NAMES = ("launch_bound", "compute_bound", "projection", "accuracy", "counts", "proofs", "kronecker")


def main() -> int:
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTION_NAMES, help="default: all that run on --device")
    parser.add_argument("--device", choices=devices, default=devices[0])
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one case of a section")
    arguments = parser.parse_args()
    modules = {x: importlib.import_module(f"benchmarks.gpu.sections.{x}") for x in arguments.sections or SECTION_NAMES}
    unavailable = [name for name, module in modules.items() if arguments.device not in module.SECTIONS]
    if arguments.sections and unavailable:
        parser.error(f"Sections {unavailable} need a CUDA device.")
    is_cuda = arguments.device == "cuda"
    device_name = torch.cuda.get_device_name() if is_cuda else f"CPU, {torch.get_num_threads()} threads"
    print(f"{device_name}, torch {torch.__version__}, Python {sys.version.split()[0]}")
    device, results = torch.device("cuda:0" if is_cuda else "cpu"), []
    for name, module in modules.items():
        if name not in unavailable:
            start = time.monotonic()
            print(f"\n## {name}\n\n{module.__doc__.strip()}", flush=True)
            results.append(print_section(module.SECTIONS[device.type], device, arguments.timeout))
            print(f"\nSection {name} took {time.monotonic() - start:.0f} s.", flush=True)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
