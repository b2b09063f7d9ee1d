"""The peer's ViT or CLIP, and its data: a Parquet file, decoded and cropped with Pillow."""

import io
import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoTokenizer, CLIPModel, ViTForImageClassification


class Pictures(torch.utils.data.Dataset):
    """It is in memory, with its texts tokenized, and spares itself the slower image processor."""

    def __init__(self, like: Path, file: Path, texts: bool) -> None:
        settings = json.loads((like / "preprocessor_config.json").read_text())
        self.mean, self.std = (np.float32(settings[f"image_{x}"]) * 255 for x in ("mean", "std"))
        self.side, self.resample = settings["patches"]["size"][0], settings["resample"]
        table = pyarrow.parquet.read_table(file)
        self.files = [cell["bytes"] for cell in table["image"].to_pylist()]
        self.mean_tokens = 1 + (self.side // settings["patches"]["patch_size"]) ** 2
        if texts:
            rows = AutoTokenizer.from_pretrained(like)(table["caption"].to_pylist())["input_ids"]
            self.others = [{"input_ids": torch.tensor(row)} for row in rows]
            self.mean_tokens += np.mean(list(map(len, rows)))
        else:
            self.others = [{"labels": torch.tensor(x)} for x in table["label"].to_pylist()]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        image = Image.open(io.BytesIO(self.files[index])).convert("RGB")
        wide, high = (length * random.uniform(0.6, 1) ** 0.5 for length in image.size)
        left, top = random.uniform(0, image.width - wide), random.uniform(0, image.height - high)
        box = left, top, min(left + wide, image.width), min(top + high, image.height)
        pixels = np.asarray(image.resize((self.side, self.side), self.resample, box), np.float32)
        pixels = torch.from_numpy((pixels - self.mean) / self.std).permute(2, 0, 1)
        return {"pixel_values": pixels, **self.others[index]}


class ImageCollator:
    def __call__(self, rows: list[dict[str, torch.Tensor]]) -> dict[str, Any]:
        pixels = {"pixel_values": torch.stack([row["pixel_values"] for row in rows])}
        if "labels" in rows[0]:
            return pixels | {"labels": torch.stack([row["labels"] for row in rows])}
        ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        return pixels | {"input_ids": ids, "return_loss": True}  # causal, so it needs no mask


def on_images(like: Path, file: Path) -> tuple[Any, Pictures]:
    config = AutoConfig.from_pretrained(like)
    clip = config.model_type == "clip"
    return (CLIPModel if clip else ViTForImageClassification)(config), Pictures(like, file, clip)
