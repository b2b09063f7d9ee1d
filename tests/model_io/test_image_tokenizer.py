"""Loading VQGANs from taming-transformers checkpoints, training one, and generating images."""

import base64
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import ChameleonVQVAE, ChameleonVQVAEConfig, JanusVQVAEConfig
from transformers.models.janus.modeling_janus import JanusVQVAEDecoder

from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.vqgan import load_image_tokenizer
from pretrainer.tokenization.image import train as vqgan_training
from pretrainer.tokenization.processor import Processor

from pictures import COLOURS, picture
from support import corpus_for, objective_on, refused, succeed, tiny, train, train_words

PIXELS = torch.from_numpy(np.stack([picture(n, np.random.default_rng(n))[0] for n in range(12)]))


@pytest.fixture
def taming():
    """Chameleon's encoder and Janus's decoder are taming's, but for the order of its levels."""
    torch.manual_seed(0)
    sizes = {"base_channels": 32, "channel_multiplier": [1, 2, 2], "num_res_blocks": 1}
    sizes |= {"latent_channels": 8, "embed_dim": 8, "num_embeddings": 50}
    coder = ChameleonVQVAE(ChameleonVQVAEConfig(**sizes, resolution=16, attn_resolutions=[8]))
    decoder = JanusVQVAEDecoder(JanusVQVAEConfig(**sizes)).eval()
    for weight in coder.parameters():
        weight.data += 0.1 * torch.randn(weight.shape)
    weights = dict(coder.state_dict()) | {"loss.discriminator.main.0.weight": torch.ones(3)}
    for name, weight in decoder.state_dict().items():
        weights["decoder." + re.sub(r"^up\.(\d)", lambda x: f"up.{2 - int(x[1])}", name)] = weight
    return coder, decoder, weights


def loaded(weights):
    torch.save({"state_dict": weights, "global_step": 9, "callbacks": {Image.Image: 1}}, "a.ckpt")
    return Processor(image_tokenizer=load_image_tokenizer("a.ckpt")).load_vqgan()


@pytest.mark.parametrize("form", ["plain", "gumbel", "first stage"])
@torch.no_grad()
def test_a_checkpoint_codes_and_decodes_as_its_network_does(taming, form):
    coder, decoder, weights = taming
    encoded, codebook = (
        coder.encode(PIXELS.movedim(-1, 1) / 127.5 - 1),
        coder.quantize.embedding.weight,
    )
    codes = encoded.image_tokens.view(12, 4, 4)
    if form == "gumbel":
        to_logits = torch.nn.Conv2d(8, 50, 1)
        weights["quantize.embed.weight"] = weights.pop("quantize.embedding.weight")
        weights |= to_logits.state_dict(prefix="quantize.proj.")
        codes = to_logits(coder.quant_conv(encoded.last_hidden_state)).argmax(1)
    if form == "first stage":
        weights = {f"first_stage_model.{k}": x for k, x in weights.items()} | {
            "encoder.x": codebook
        }
    vqgan = loaded(weights)
    assert torch.equal(vqgan.encode(PIXELS), codes) and len(codes.unique()) > 3
    image = (
        decoder(coder.post_quant_conv(codebook[codes].movedim(-1, 1))).clamp(-1, 1).movedim(1, -1)
    )
    torch.testing.assert_close(vqgan.decode(codes).float(), 127.5 * (image + 1), rtol=0, atol=0.51)


def test_a_loaded_one_sets_the_patches_travels_with_the_model_and_is_checked(taming):
    loaded(weights := taming[2])
    words = train_words(corpus_for("beit"), "run", "objective=beit", "train.steps=2")
    assert "tokenizer's is 4" in refused(
        *words, "image_tokenizer.path=a.ckpt", "image.patch_size=8"
    )
    succeed(*words, "image_tokenizer.path=a.ckpt")
    train(
        corpus_for("dalle"), "next", "objective=dalle", "train.steps=1", "image_tokenizer.path=run"
    )
    assert (
        find_model("next").require_processor().codebook_size
        == find_model("run").arch.output_vocab_size
        == 50
    )
    lacking = {key: x for key, x in weights.items() if key != "decoder.mid.block_1.conv2.bias"}
    faults = {
        "it lacks decoder.mid": lacking,
        "unexpected encoder.x": weights | {"encoder.x": PIXELS},
    }
    for message, state in faults.items():
        torch.save(state, "bad.ckpt")
        assert message in refused(*words, "out=other", "image_tokenizer.path=bad.ckpt")


def test_one_that_is_trained_here_restores_new_images_even_with_a_discriminator(monkeypatch):
    monkeypatch.setattr(vqgan_training, "DISCRIMINATOR_START", 50)
    words = tiny("objective=beit", "image_tokenizer={steps: 70, vocab_size: 64, width: 32}")
    vqgan = objective_on(corpus_for("beit"), *words)[1].processor.load_vqgan()
    codes, real = vqgan.encode(PIXELS), PIXELS.float()
    assert (vqgan.decode(codes) - real).square().mean() < 0.25 * real.var(0).mean()
    assert len(codes.unique()) > 30


def test_dalle_draws_what_it_is_told_and_says_what_it_sees():
    words = ["objective={name: dalle, caption_rate: 0.4}", "train.steps=300", "train.batch_size=8"]
    train(corpus_for("dalle", 240), "run", *words, "model.dropout=0", "data.seq_len=auto")
    prompts = [f"a {colour} square" for colour in COLOURS]
    drawn = succeed("generate", "run", *prompts, "--out=drawn", "--temperature=0")["images"]
    for path, colour in zip(drawn, COLOURS.values(), strict=True):
        assert np.abs(np.asarray(Image.open(path))[6:10, 6:10].mean((0, 1)) - colour).max() < 60
    again = succeed("generate", "run", prompts[0], "--out=drawn", "--beams=2")["images"]
    assert again == [str(Path("drawn/image-5.png"))]
    captions = succeed("generate", "run", *(f"--images={path}" for path in drawn))["texts"]
    assert [text.split()[1] for text in captions] == list(COLOURS)
    pictures = re.findall(r'src="data:image/png;base64,(.*?)"', Path("run/report.html").read_text())
    assert pictures and all(base64.b64decode(text).startswith(b"\x89PNG") for text in pictures)
