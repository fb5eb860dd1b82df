"""``python -m autotune_model`` is the ``autotune-model`` command."""

import sys

from autotune_model.cli.main import main

# Spawned workers import this module under another name, and must not run the command again.
if __name__ == "__main__":
    sys.exit(main())
