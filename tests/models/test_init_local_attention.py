"""A new model's first attention heads look at nearby tokens, also in `transformers`."""

import pytest
import torch
from transformers import AutoModel

from support import train

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(("objective", "sides"), [("lm", [-1, -1]), ("mlm", [1, -1])])
def test_the_first_heads_initially_attend_to_nearby_tokens(objective, sides, corpus):
    size = ["model.width=64", "model.heads=2", "model.layers=2", "train.steps=1", "optim.lr=1e-9"]
    train(corpus, "run", f"objective={objective}", *size)
    model = AutoModel.from_pretrained("run/model", attn_implementation="eager")
    tokens = torch.randint(20, 300, (8, 32), generator=torch.Generator().manual_seed(0))
    weights = model(tokens, output_attentions=True).attentions[0][:, :, 24].mean(0)
    for head, side in zip(weights, sides, strict=True):
        assert (head.argmax() - 24) * side in (1, 2, 3) and head.max() > 0.15
