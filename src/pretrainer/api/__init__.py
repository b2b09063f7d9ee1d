"""The commands as functions. Each returns what its command prints with `--json`.

Imports are inside the functions, so that a mistake is reported before torch has loaded.
"""

import os

Name = str | os.PathLike[str]
