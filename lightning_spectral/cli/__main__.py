import sys

from lightning_spectral.cli import main

if __name__ == "__main__":
    sys.exit(main())
