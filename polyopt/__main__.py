"""`python -m polyopt`."""

import sys

from polyopt.cli.main import main

sys.exit(main())
