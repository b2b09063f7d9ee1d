import json
from pathlib import Path

import pytest
import torch


@pytest.fixture
def sharded():
    """A folder of two pickled shards, with their index."""
    folder = Path("source")
    folder.mkdir()
    weight_map = {f"w{n}": f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)}
    for key, name in weight_map.items():
        torch.save({key: torch.full((3,), float(key[1]))}, folder / name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "README.md").write_text("Cases\n")
    return folder
