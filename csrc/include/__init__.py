"""The C headers that generated code is assembled from."""

from pathlib import Path

HEADER_DIRECTORY = Path(__file__).parent
