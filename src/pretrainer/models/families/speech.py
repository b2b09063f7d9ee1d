"""The speech recognition family, Speech2Text."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pretrainer.media.config import STRIDE
from pretrainer.models.architecture import Architecture
from pretrainer.models.families.mapping import LAYER_NORM_AND_BIASES, Family, HFMapping, Values
from pretrainer.models.families.seq2seq import FINAL_NORMS, bart_like


def _write_speech(arch: Architecture) -> Values:
    speech = arch.embedding.speech
    assert speech is not None
    return {
        "is_encoder_decoder": True,
        "max_source_positions": STRIDE * arch.max_positions,
        "input_feat_per_channel": speech.bins,
        "conv_channels": speech.channels,
        "conv_kernel_sizes": speech.kernel_sizes,
    }


def _read_speech(config: Mapping[str, Any], names: list[str]) -> Values:
    speech = {
        "bins": config.get("input_feat_per_channel", 80) * config.get("input_channels", 1),
        "channels": config.get("conv_channels", 1024),
        "kernel_sizes": config.get("conv_kernel_sizes", (5, 5)),
    }
    return {"speech": speech}


def _speech_to_text() -> HFMapping:
    convolutions = {"model.encoder.conv.conv_layers.{}": "embedding.convolutions.{}"}
    bart = bart_like("speech_to_text", "Speech2Text", "s2t", FINAL_NORMS | convolutions)
    modules = {
        hf_name: native for hf_name, native in bart.modules.items() if hf_name != "model.shared"
    }

    def kernel_shape(index: int) -> Any:
        return lambda arch, _: arch.embedding.speech.conv_shapes(arch.hidden_size)[index]

    return replace(
        bart,
        settings={
            **bart.settings,
            "vocab_size": ("vocab_size", 10000),
            "decoder_layers": ("decoder_layers", 6),
            "width": ("d_model", 256),
            "heads": ("encoder_attention_heads", 4),
            "ffn_width": ("encoder_ffn_dim", 2048),
            "max_positions": ("max_target_positions", 1024),
            "activation": ("activation_function", "relu"),
            "scale_embeddings": ("scale_embedding", True),
            "tie_embeddings": ("tie_word_embeddings", True),
        },
        modules=modules | {"model.decoder.embed_tokens": "target_embedding.tokens"},
        reshapes={rf"conv_layers\.{index}\.weight$": kernel_shape(index) for index in range(2)},
        aliases={},
        write=_write_speech,
        read=_read_speech,
        with_ids=lambda config, ids: {**config, **ids, "pad_token_id": 1},  # the HF encoder needs 1
    )


ENTRIES = {
    "speech_to_text": Family(
        LAYER_NORM_AND_BIASES
        | {
            "mask": "fully_visible",
            "positions": "sinusoidal",
            "sinusoids": "fairseq",
            "scale_embeddings": True,
            "activation": "relu",
            "tie_embeddings": True,
            "init": "zero_output",
        },
        _speech_to_text(),
        modality="speech",
    ),
}
