import sys

from pytest_sanitize.cli import main

sys.exit(main())
