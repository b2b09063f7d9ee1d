"""The encoder-only families: ModernBERT, BERT, RoBERTa, XLM-R and ALBERT."""

from collections.abc import Mapping
from typing import Any

from pretrainer.models.architecture import Architecture
from pretrainer.models.families.mapping import (
    BRANCHES,
    ENCODER_BLOCK,
    FUSED_QKV,
    LAYER_NORM_AND_BIASES,
    Dropouts,
    Family,
    HFHead,
    HFMapping,
    Values,
    attention_modules,
    in_layers,
    token_heads,
)
from pretrainer.nn.config import Head

# The post-norm Transformer that BERT, RoBERTa and BART share.
POST_NORM = LAYER_NORM_AND_BIASES | {
    "mask": "fully_visible",
    "positions": "learned",
    "norm_position": "post",
    "embedding_norm": True,
    "activation": "gelu",
    "tie_embeddings": True,
    "head_bias": True,
    "init": "zero_output",
}
_BERT = POST_NORM | {"segments": 2, "norm_eps": 1e-12}

_SIZES = {
    "vocab_size": ("vocab_size", 30522),
    "layers": ("num_hidden_layers", 12),
    "width": ("hidden_size", 768),
    "heads": ("num_attention_heads", 12),
    "ffn_width": ("intermediate_size", 3072),
    "max_positions": ("max_position_embeddings", 512),
    "tie_embeddings": ("tie_word_embeddings", True),
}
_SETTINGS = _SIZES | {
    "segments": ("type_vocab_size", 2),
    "norm_eps": ("layer_norm_eps", 1e-12),
}
_DROPOUTS: Dropouts = {
    "hidden_dropout_prob": (0.1, ("embedding", *BRANCHES, "classifier")),
    "attention_probs_dropout_prob": (0.1, ("attention",)),
    "classifier_dropout": (None, ("classifier",)),
}
_UNUSED = r"\.(position|token_type)_ids$|\.pooler\."  # the pooler, unless a head maps it


def bert_embeddings(prefix: str) -> dict[str, str]:
    """Map the modules of a BERT-style embedding layer at `prefix`."""
    return {
        f"{prefix}.word_embeddings": "embedding.tokens",
        f"{prefix}.position_embeddings": "embedding.positions",
        f"{prefix}.token_type_embeddings": "embedding.segments",
        f"{prefix}.LayerNorm": "embedding.norm",
    }


def _bert_body(prefix: str) -> Values:
    block = attention_modules("attention", "self.query self.key self.value output.dense") | {
        "attention.output.LayerNorm": "attention_norm",
        "intermediate.dense": "ffn.up",
        "output.dense": "ffn.output",
        "output.LayerNorm": "ffn_norm",
    }
    return {
        **bert_embeddings(f"{prefix}.embeddings"),
        **in_layers(f"{prefix}.encoder.layer.{{}}", ENCODER_BLOCK, block),
    }


def mlm_head(class_name: str, dense: str, norm: str, decoder: str) -> HFHead:
    """Return a masked LM head, given the HF names of its three modules."""
    modules = {dense: "heads.mlm.transform.dense", norm: "heads.mlm.transform.norm"}
    return HFHead(class_name, dense, modules | {decoder: "heads.mlm"})


def _pooled_head(class_name: str, head: str, dense: str, output: str) -> HFHead:
    modules = {dense: f"heads.{head}.dense", output: f"heads.{head}.output"}
    return HFHead(class_name, f"{output}.", modules)


def _task_heads(name: str, pooler: str) -> dict[Head, HFHead]:
    choice = _pooled_head(f"{name}ForMultipleChoice", "choice", pooler, "classifier")
    return token_heads(name) | {"choice": choice}


def _modernbert_head(task: str, head: Head) -> HFHead:
    modules = {
        "head.dense": f"heads.{head}.transform.dense",
        "head.norm": f"heads.{head}.transform.norm",
        "classifier": f"heads.{head}.output",
    }
    return HFHead(f"ModernBertFor{task}", "classifier.", modules)


def _roberta(model_type: str, name: str, vocab_size: int) -> HFMapping:
    return HFMapping(
        model_type,
        _SETTINGS | {"vocab_size": ("vocab_size", vocab_size)},
        _bert_body("roberta"),
        {
            "mlm": mlm_head(
                f"{name}ForMaskedLM", "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"
            ),
            "cls": _pooled_head(
                f"{name}ForSequenceClassification", "cls", "classifier.dense", "classifier.out_proj"
            ),
            **_task_heads(name, "roberta.pooler.dense"),
        },
        base_prefix="roberta.",
        objective="mlm",
        dropouts=_DROPOUTS,
        storage={r"position_embeddings": "offset"},
        aliases={"lm_head.decoder.bias": "lm_head.bias"},
        unused=_UNUSED,
        offset=lambda config: config.get("pad_token_id", 1) + 1,
        counts_offset=True,
    )


def _write_modernbert(arch: Architecture) -> Values:
    attention, positions = arch.attention, arch.positions
    bases = {"full_attention": positions.rope_base, "sliding_attention": positions.local_rope_base}
    return {
        "layer_types": [
            "sliding_attention" if layer in attention.local_layers else "full_attention"
            for layer in range(arch.layers)
        ],
        "local_attention": 2 * attention.local_distance,
        "rope_parameters": {
            layer_type: {"rope_type": "default", "rope_theta": base}
            for layer_type, base in bases.items()
        },
        "classifier_pooling": "mean" if arch.head.pooling == "mean" else "cls",
        # Versions before transformers 5 read only these keys.
        "global_attn_every_n_layers": 3 if attention.local_layers else 1,
        "global_rope_theta": positions.rope_base,
        "local_rope_theta": positions.local_rope_base,
    }


def _read_modernbert(config: Mapping[str, Any], names: list[str]) -> Values:
    every = config.get("global_attn_every_n_layers", 3)
    rope = config.get("rope_parameters") or {}
    local = [layer % every > 0 for layer in range(config.get("num_hidden_layers", 22))]
    if config.get("layer_types"):
        local = [layer_type == "sliding_attention" for layer_type in config["layer_types"]]

    def base(layer_type: str, old_key: str, default: float) -> float:
        return rope.get(layer_type, {}).get("rope_theta", config.get(old_key, default))

    return {
        "local_layers": tuple(layer for layer, is_local in enumerate(local) if is_local),
        "local_distance": config.get("local_attention", 128) // 2,
        "rope_base": base("full_attention", "global_rope_theta", 160_000.0),
        "local_rope_base": base("sliding_attention", "local_rope_theta", 10_000.0),
        "pooling": "mean" if config.get("classifier_pooling") == "mean" else "first",
    }


ENTRIES = {
    "modernbert": Family(
        {
            "mask": "fully_visible",
            "norm": "layer",
            "norm_eps": 1e-5,
            "norm_bias": False,
            "embedding_norm": True,
            "first_norm": False,
            "gated": True,
            "activation": "gelu",
            "tie_embeddings": True,
            "head_bias": True,
            "classifier": "transform",
            "pooling": "mean",
            "init": "zero_output",
        },
        HFMapping(
            "modernbert",
            _SIZES
            | {
                "vocab_size": ("vocab_size", 50368),
                "layers": ("num_hidden_layers", 22),
                "ffn_width": ("intermediate_size", 1152),
                "max_positions": ("max_position_embeddings", 8192),
                "activation": ("hidden_activation", "gelu"),
                "norm_eps": ("norm_eps", 1e-5),
                "norm_bias": ("norm_bias", False),
                "attention_bias": ("attention_bias", False),
                "ffn_bias": ("mlp_bias", False),
                "head_bias": ("decoder_bias", True),
            },
            {
                "model.embeddings.tok_embeddings": "embedding.tokens",
                "model.embeddings.norm": "embedding.norm",
                **in_layers(
                    "model.layers.{}",
                    ENCODER_BLOCK,
                    {
                        "attn_norm": "attention_norm",
                        "attn.Wqkv": FUSED_QKV,
                        "attn.Wo": "attention.output",
                        "mlp_norm": "ffn_norm",
                        "mlp.Wi": ("ffn.gate", "ffn.up"),
                        "mlp.Wo": "ffn.output",
                    },
                ),
                "model.final_norm": "encoder.norm",
            },
            {
                "mlm": HFHead(
                    "ModernBertForMaskedLM",
                    "decoder.",
                    mlm_head("", "head.dense", "head.norm", "decoder").modules,
                ),
                "cls": _modernbert_head("SequenceClassification", "cls"),
                "tag": _modernbert_head("TokenClassification", "tag"),
                "span": _modernbert_head("QuestionAnswering", "span"),
                "choice": _modernbert_head("MultipleChoice", "choice"),
            },
            base_prefix="model.",
            objective="mlm",
            duplicate_keys={"classifier_activation": "activation", "classifier_bias": "ffn_bias"},
            dropouts={
                "embedding_dropout": (0.0, ("embedding",)),
                "attention_dropout": (0.0, ("attention", "attention_output")),
                "mlp_dropout": (0.0, ("activation",)),
                "classifier_dropout": (0.0, ("classifier",)),
            },
            write=_write_modernbert,
            read=_read_modernbert,
            has_cls_and_sep_ids=True,
        ),
    ),
    "bert": Family(
        _BERT,
        HFMapping(
            "bert",
            _SETTINGS | {"activation": ("hidden_act", "gelu")},
            _bert_body("bert"),
            {
                "mlm": mlm_head(
                    "BertForMaskedLM",
                    "cls.predictions.transform.dense",
                    "cls.predictions.transform.LayerNorm",
                    "cls.predictions.decoder",
                ),
                "sp": _pooled_head(
                    "BertForPreTraining", "sp", "bert.pooler.dense", "cls.seq_relationship"
                ),
                "cls": _pooled_head(
                    "BertForSequenceClassification", "cls", "bert.pooler.dense", "classifier"
                ),
                **_task_heads("Bert", "bert.pooler.dense"),
            },
            base_prefix="bert.",
            pooler="bert.pooler.dense",
            objective="mlm",
            dropouts=_DROPOUTS,
            aliases={"cls.predictions.decoder.bias": "cls.predictions.bias"},
            unused=_UNUSED,
        ),
    ),
    "roberta": Family(
        POST_NORM | {"segments": 1}, _roberta("roberta", "Roberta", 50265), needs_pad_token=True
    ),
    "xlm-roberta": Family(
        POST_NORM | {"segments": 1},
        _roberta("xlm-roberta", "XLMRoberta", 30522),
        needs_pad_token=True,
    ),
    "albert": Family(
        _BERT | {"activation": "gelu_fast", "share_layers": True, "embedding_width": 128},
        HFMapping(
            "albert",
            _SETTINGS
            | {
                "activation": ("hidden_act", "gelu_new"),
                "embedding_width": ("embedding_size", 128),
                "vocab_size": ("vocab_size", 30000),
                "width": ("hidden_size", 4096),
                "heads": ("num_attention_heads", 64),
                "ffn_width": ("intermediate_size", 16384),
            },
            {
                **bert_embeddings("albert.embeddings"),
                "albert.encoder.embedding_hidden_mapping_in": "embedding.projection",
                **in_layers(
                    "albert.encoder.albert_layer_groups.{}.albert_layers.0",
                    ENCODER_BLOCK,
                    attention_modules("attention", "query key value dense")
                    | {
                        "attention.LayerNorm": "attention_norm",
                        "ffn": "ffn.up",
                        "ffn_output": "ffn.output",
                        "full_layer_layer_norm": "ffn_norm",
                    },
                ),
            },
            {
                "mlm": mlm_head(
                    "AlbertForMaskedLM",
                    "predictions.dense",
                    "predictions.LayerNorm",
                    "predictions.decoder",
                ),
                "sp": _pooled_head(
                    "AlbertForPreTraining", "sp", "albert.pooler", "sop_classifier.classifier"
                ),
                "cls": _pooled_head(
                    "AlbertForSequenceClassification", "cls", "albert.pooler", "classifier"
                ),
                **_task_heads("Albert", "albert.pooler"),
            },
            base_prefix="albert.",
            pooler="albert.pooler",
            objective="mlm",
            dropouts={
                "hidden_dropout_prob": (0.0, ("embedding", "attention_output")),
                "attention_probs_dropout_prob": (0.0, ("attention",)),
                "classifier_dropout_prob": (0.1, ("classifier",)),
            },
            aliases={"predictions.decoder.bias": "predictions.bias"},
            unused=_UNUSED,
        ),
    ),
}
