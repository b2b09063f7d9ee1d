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
from support import corpus_for, objective_on, refused, succeed, tiny, train, train_args

PIXELS = torch.from_numpy(np.stack([picture(n, np.random.default_rng(n))[0] for n in range(12)]))


@pytest.fixture
def taming():
    """Build a taming-transformers VQGAN from Chameleon's encoder and Janus's decoder.

    Both have taming's architecture, except that the decoder numbers its levels in reverse.
    """
    torch.manual_seed(0)
    sizes = {"base_channels": 32, "channel_multiplier": [1, 2, 2], "num_res_blocks": 1}
    sizes |= {"latent_channels": 8, "embed_dim": 8, "num_embeddings": 50}
    encoder = ChameleonVQVAE(ChameleonVQVAEConfig(**sizes, resolution=16, attn_resolutions=[8]))
    decoder = JanusVQVAEDecoder(JanusVQVAEConfig(**sizes)).eval()
    for weight in encoder.parameters():
        weight.data += 0.1 * torch.randn(weight.shape)
    weights = dict(encoder.state_dict()) | {"loss.discriminator.main.0.weight": torch.ones(3)}
    for name, weight in decoder.state_dict().items():
        weights["decoder." + re.sub(r"^up\.(\d)", lambda x: f"up.{2 - int(x[1])}", name)] = weight
    return encoder, decoder, weights


def save_and_load(weights):
    torch.save({"state_dict": weights, "global_step": 9, "callbacks": {Image.Image: 1}}, "a.ckpt")
    return Processor(image_tokenizer=load_image_tokenizer("a.ckpt")).load_vqgan()


@pytest.mark.parametrize("form", ["plain", "gumbel", "first stage"])
@torch.no_grad()
def test_a_loaded_vqgan_encodes_and_decodes_like_the_reference(taming, form):
    encoder, decoder, weights = taming
    encoded = encoder.encode(PIXELS.movedim(-1, 1) / 127.5 - 1)
    codebook = encoder.quantize.embedding.weight
    vq_tokens = encoded.image_tokens.view(12, 4, 4)
    if form == "gumbel":
        to_logits = torch.nn.Conv2d(8, 50, 1)
        weights["quantize.embed.weight"] = weights.pop("quantize.embedding.weight")
        weights |= to_logits.state_dict(prefix="quantize.proj.")
        vq_tokens = to_logits(encoder.quant_conv(encoded.last_hidden_state)).argmax(1)
    if form == "first stage":
        weights = {f"first_stage_model.{k}": x for k, x in weights.items()} | {
            "encoder.x": codebook
        }
    vqgan = save_and_load(weights)
    assert torch.equal(vqgan.encode(PIXELS), vq_tokens) and len(vq_tokens.unique()) > 3
    image = (
        decoder(encoder.post_quant_conv(codebook[vq_tokens].movedim(-1, 1)))
        .clamp(-1, 1)
        .movedim(1, -1)
    )
    torch.testing.assert_close(
        vqgan.decode(vq_tokens).float(), 127.5 * (image + 1), rtol=0, atol=0.51
    )


@pytest.mark.integration
def test_a_loaded_vqgan_is_validated_sets_the_patch_size_and_is_saved_with_the_model(taming):
    save_and_load(weights := taming[2])
    args = train_args(corpus_for("beit"), "run", "objective=beit", "train.steps=2")
    assert "tokenizer's is 4" in refused(*args, "image_tokenizer.path=a.ckpt", "image.patch_size=8")
    succeed(*args, "image_tokenizer.path=a.ckpt")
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
        assert message in refused(*args, "out=other", "image_tokenizer.path=bad.ckpt")


@pytest.mark.thorough
def test_a_vqgan_trained_with_a_discriminator_reconstructs_new_images(no_shortcuts, monkeypatch):
    monkeypatch.setattr(vqgan_training, "DISCRIMINATOR_START", 50)
    args = tiny("objective=beit", "image_tokenizer={steps: 70, vocab_size: 64, width: 32}")
    vqgan = objective_on(corpus_for("beit"), *args)[1].processor.load_vqgan()
    vq_tokens, real = vqgan.encode(PIXELS), PIXELS.float()
    assert (vqgan.decode(vq_tokens) - real).square().mean() < 0.25 * real.var(0).mean()
    assert len(vq_tokens.unique()) > 30


@pytest.mark.integration
def test_dalle_generates_images_from_prompts_and_captions_from_images(no_shortcuts):
    args = ["objective={name: dalle, caption_rate: 0.4}", "train.steps=200", "train.batch_size=16"]
    # With fewer images it memorises their noise, and rounding decides which figure it draws.
    args += ["model.width=64", "model.dropout=0", "data.seq_len=auto"]
    train(corpus_for("dalle", 1080), "run", *args)
    prompts = [f"a {colour} square" for colour in COLOURS]
    drawn = succeed("generate", "run", *prompts, "--out=drawn", "--temperature=0")["images"]
    for path, colour in zip(drawn, COLOURS.values(), strict=True):
        assert np.abs(np.asarray(Image.open(path))[6:10, 6:10].mean((0, 1)) - colour).max() < 60
    again = succeed("generate", "run", prompts[0], "--out=drawn", "--beams=2")["images"]
    assert again == [str(Path("drawn/image-5.png"))]
    captions = succeed("generate", "run", *(f"--images={path}" for path in drawn))["texts"]
    assert [text.split()[1] for text in captions] == list(COLOURS)
    images = re.findall(r'src="data:image/png;base64,(.*?)"', Path("run/report.html").read_text())
    assert images and all(base64.b64decode(text).startswith(b"\x89PNG") for text in images)
