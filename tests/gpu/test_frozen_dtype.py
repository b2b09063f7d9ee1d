"""LoRA on a 16-bit base trains on a GPU as it does on the same values in fp32."""

from pathlib import Path

import pytest

from gpu_support import BF16_TOLERANCE, ON_DEVICE, needs_cuda, needs_gpu
from support import continued, losses, random_hf_model

pytestmark = needs_gpu


@needs_cuda
@pytest.mark.parametrize("family", ["llama", "olmo2"])  # a native and a wrapped model
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_lora_on_a_bf16_base(family, precision, tokenizer, corpus):
    args = [ON_DEVICE, f"train.precision={precision}", "model.lora=4", "train.steps=6"]
    for base in ("bf16", "fp32"):
        model = random_hf_model(family, base, tokenizer).bfloat16()
        (model if base == "bf16" else model.float()).save_pretrained(base)
        continued(base, corpus, f"from-{base}", *args, "optim.lr=0.01")
    tolerance = 1e-4 if precision == "fp32" else BF16_TOLERANCE
    assert losses(Path("from-bf16")) == pytest.approx(losses(Path("from-fp32")), abs=tolerance)
