"""Every fast path gives the loss and the gradients of plain PyTorch."""

import pytest
import torch

from pretrainer.nn import linear, loss
from pretrainer.nn.config import IGNORE, Kernels
from pretrainer.nn.norm import rms_norm
from pretrainer.nn.rotary import rotate, rotation

from support import FAMILIES, logits, random_model, thorough

LENGTH = 80  # more than one band of queries
PATHS = {
    "onednn": {"matmul": "onednn"},
    "native": {"matmul": "native", "attention": "native", "native": True, "loss": "chunked"},
    "eager": {"attention": "eager"},
    "native matmul": {"attention": "eager", "matmul": "native"},
    "chunked": {"loss": "chunked"},
    "recompute": {"recompute": True},
    "together": {"matmul": "onednn", "attention": "eager", "loss": "chunked", "recompute": True},
}


@pytest.fixture(autouse=True)
def _small_thresholds(monkeypatch):
    monkeypatch.setattr(linear, "MIN_MULTIPLY_ADDS", {"native": 0, "onednn": 0})
    monkeypatch.setattr(loss, "CHUNK_LOGITS", {"cpu": 1})
    monkeypatch.setattr(loss, "MIN_ROWS", 50)


def loss_and_gradients(model, kernels, dtype=None):
    if not linear.matmul_backend_available(kernels.matmul):
        pytest.skip(f"this machine has no {kernels.matmul} matmul")
    generator = torch.Generator().manual_seed(0)
    tokens, decoder_tokens, labels = torch.randint(96, (3, 2, LENGTH), generator=generator)
    labels[0, 5:60] = IGNORE
    batch = {"inputs": tokens, "decoder_inputs": decoder_tokens, "labels": labels}
    if model.arch.sees_ahead:
        batch["inputs.lengths"] = torch.tensor([LENGTH, LENGTH - 9])
    model.set_kernels(kernels)
    model.zero_grad()
    torch.manual_seed(0)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        (score,) = model(batch, smoothing=0.1 if model.arch.decoder_layers else 0.0).values()
    (score.loss / 105).backward()
    grads = {name: p.grad for name, p in model.named_parameters()}
    return {"loss": score.loss.detach() / 105, **grads} | ({} if dtype else {"hits": score.correct})


def assert_matches_plain(model, kernels, dtype=None, tolerance=1e-4):
    plain, fast = loss_and_gradients(model, Kernels()), loss_and_gradients(model, kernels, dtype)
    for name in fast:
        assert (fast[name] - plain[name]).norm() <= tolerance * (plain[name].norm() + 0.01), name


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("family", [*FAMILIES, "bloom", "bert", "t5", "bart"])
def test_each_fast_path_matches_plain_pytorch(family, path):
    assert_matches_plain(random_model(family, LENGTH), Kernels(**PATHS[path]))


@pytest.mark.parametrize("family", ["llama", "nanochat", "bert"])  # with a logit cap, and a bias
@torch.no_grad()
def test_validation_with_the_c_kernels_matches_plain_pytorch(family):
    if not linear.matmul_backend_available("native"):
        pytest.skip("this machine has no kernels in C")
    model = random_model(family, LENGTH).eval()
    tokens = torch.randint(96, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    (all_logits,) = model({"inputs": tokens}, returns="logits").values()
    labels = torch.where(tokens % 2 == 0, all_logits.argmax(-1), tokens)
    labels[0, 5:60] = IGNORE
    model.set_kernels(Kernels(**PATHS["native"]))
    (score,) = model({"inputs": tokens, "labels": labels}).values()
    expected = torch.nn.functional.cross_entropy(all_logits.mT, labels, reduction="sum")
    assert score.loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert score.correct == (all_logits.argmax(-1) == labels).sum() > 0


@pytest.mark.integration
@pytest.mark.parametrize("family", ["llama", *thorough("bert", "nanochat", "gpt2", "t5")])
def test_compiled_models_match_plain_pytorch(family):
    kernels = Kernels(**PATHS["together"] | {"compile": True, "recompute": family == "llama"})
    if family in ("llama", "t5"):
        kernels = kernels.replace(**PATHS["native"])
    assert_matches_plain(random_model(family, LENGTH), kernels)


@pytest.mark.parametrize(
    ("dtype", "path"),
    [(torch.bfloat16, "chunked"), (torch.bfloat16, "native"), (torch.float16, "chunked")],
)
@pytest.mark.parametrize("family", [*FAMILIES, "modernbert", "pegasus"])
def test_mixed_precision_stays_close_to_fp32(family, dtype, path):
    tolerance = 0.1 if dtype == torch.bfloat16 else 0.02 if family == "pegasus" else 0.01
    # If a token had only some experts, rounding could give it other ones.
    model = random_model(family, LENGTH, **{"experts": 2} if family == "qwen3_moe" else {})
    assert_matches_plain(model, Kernels(**PATHS[path]), dtype, tolerance)


@pytest.mark.thorough
def test_compiled_bf16_stays_close_to_fp32():
    kernels = Kernels(attention="eager", loss="chunked", compile=True)
    assert_matches_plain(random_model("nanochat", LENGTH), kernels, torch.bfloat16, 0.1)


@pytest.mark.parametrize("keys", [{}, PATHS["native"]])
def test_recomputation_repeats_the_same_dropout(keys):
    model = random_model("gpt2", LENGTH, dropout=0.3)
    kept, again = (loss_and_gradients(model, Kernels(**keys, recompute=x)) for x in (False, True))
    torch.testing.assert_close(again, kept, rtol=0, atol=0)


@pytest.mark.parametrize("unpadded", [False, True])
@pytest.mark.parametrize(
    ("family", "targets"), [("bert", ("mlm", "sp")), ("modernbert", ("mlm",)), ("llama", ("lm",))]
)
def test_the_last_block_skips_positions_that_no_head_reads(family, targets, unpadded):
    model, lengths = random_model(family, LENGTH, targets=targets), torch.tensor([50, LENGTH])
    tokens, real = torch.randint(96, (2, LENGTH)), torch.arange(LENGTH) < lengths[:, None]
    scored = real & (torch.arange(LENGTH) % 7 == 0)  # includes the pooled first token
    batch = {"inputs": tokens, "inputs.lengths": lengths, "class": torch.tensor([0, 1])}
    batch |= {"labels": torch.where(scored, tokens, IGNORE)}
    short = {"labels.indices": scored.flatten().nonzero()[:, 0]}
    short |= {"inputs.indices": real.flatten().nonzero()[:, 0]} if unpadded else {}
    widths, results = [], []
    last = model.encoder.blocks[-1].ffn
    last.register_forward_hook(lambda _, given, out: widths.append(out.shape[:2].numel()))
    for given in (batch, batch | short):
        total = sum(score.loss for score in model(given).values())
        results.append([total, *torch.autograd.grad(total, list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert widths == [2 * LENGTH, scored.sum() + (2 if "sp" in targets else 0)]


def test_rms_norm_has_pytorchs_gradient():
    inputs, upstream = torch.randn(5, 16, requires_grad=True), torch.randn(5, 16)
    actual, reference = rms_norm(inputs, 1e-2), torch.rms_norm(inputs, (16,), eps=1e-2)
    torch.testing.assert_close(actual, reference)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, upstream) for y in (actual, reference))
    )


@pytest.mark.parametrize("attention", ["sdpa", "eager", "native"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_later_token_never_moves_an_earlier_logit(family, attention):
    model = random_model(family, LENGTH)
    if attention == "native" and not linear.matmul_backend_available("native"):
        pytest.skip("needs AVX2 and a C compiler")
    model.set_kernels(Kernels(attention=attention))
    tokens = torch.randint(96, (1, LENGTH)).repeat(2, 1)
    tokens[1, 70] = (tokens[0, 70] + 1) % 96
    first, second = logits(model, tokens[:1])[0], logits(model, tokens[1:])[0]
    assert torch.equal(first[:70], second[:70]) and not torch.equal(first[71], second[71])


def test_rope_at_large_positions_matches_float64_under_bf16():
    arch, positions = random_model("llama").arch, torch.tensor([[0, 4097, 30_001]])
    heads = torch.randn(1, 3, 1, 8)
    with torch.autocast("cpu", torch.bfloat16):
        actual = rotate(heads, rotation(arch.positions, 8, 10_000, positions))
    angles = positions[..., None, None] * 10_000 ** (-torch.arange(4).double() / 4)
    rotated = torch.complex(*heads.double().chunk(2, -1)) * torch.exp(1j * angles)
    expected = torch.cat([rotated.real, rotated.imag], -1).float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)


def test_label_smoothing_has_no_effect_on_a_single_class():
    hidden, weight, labels = torch.ones(3, 4), torch.ones(1, 4), torch.zeros(3, dtype=torch.long)
    assert loss.cross_entropy_score(hidden @ weight.T, labels, 0.1).loss == 0
    options = loss.LossOptions(None, 0.1, False, Kernels())
    assert loss.ChunkedCrossEntropy.apply(hidden, weight, None, labels, options)[0] == 0
