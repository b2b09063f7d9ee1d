"""The default tests pass on the lowest release of torch that pyproject.toml allows."""

import subprocess
import sys

import pytest

import bootstrap


def test_the_oldest_release_is_the_one_that_the_manual_names(request):
    manual = (request.config.rootpath / "docs/reference/versions.md").read_text(encoding="utf-8")
    assert f"| torch | {bootstrap.oldest_torch()} |" in manual


@pytest.mark.thorough
def test_the_suite_passes_on_the_oldest_torch(tmp_path):
    """This installs an environment of its own, and takes as long as the whole of CI."""
    line = [sys.executable, bootstrap.__file__, "test", "--torch", "oldest"]
    done = subprocess.run([*line, "--venv", tmp_path / "venv"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
