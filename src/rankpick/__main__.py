"""`python -m rankpick`."""

import sys

from rankpick.cli.main import main

sys.exit(main())
