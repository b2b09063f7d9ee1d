"""BERT, RoBERTa, XLM-R, ALBERT and ModernBERT."""

from collections.abc import Mapping
from typing import Any

from pretrainer.models.architecture import Architecture
from pretrainer.models.families.mapping import (
    BRANCHES,
    ENCODER_BLOCK,
    JOINED_QKV,
    Dropouts,
    Family,
    Output,
    Values,
    attention,
    in_layers,
    token_heads,
)
from pretrainer.nn.config import Head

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
_UNUSED = r"\.(position|token_type)_ids$|\.pooler\."  # the pooler, unless a head has a use for it


def embeddings(prefix: str) -> dict[str, str]:
    return {
        f"{prefix}.word_embeddings": "embedding.tokens",
        f"{prefix}.position_embeddings": "embedding.positions",
        f"{prefix}.token_type_embeddings": "embedding.segments",
        f"{prefix}.LayerNorm": "embedding.norm",
    }


def _bert_body(prefix: str) -> Values:
    block = attention("attention", "self.query self.key self.value output.dense") | {
        "attention.output.LayerNorm": "attention_norm",
        "intermediate.dense": "ffn.up",
        "output.dense": "ffn.output",
        "output.LayerNorm": "ffn_norm",
    }
    return {
        **embeddings(f"{prefix}.embeddings"),
        **in_layers(f"{prefix}.encoder.layer.{{}}", ENCODER_BLOCK, block),
    }


def masked(class_name: str, dense: str, norm: str, decoder: str) -> Output:
    modules = {dense: "heads.mlm.transform.dense", norm: "heads.mlm.transform.norm"}
    return Output(class_name, dense, modules | {decoder: "heads.mlm"})


def _pooled(class_name: str, head: str, dense: str, output: str) -> Output:
    modules = {dense: f"heads.{head}.dense", output: f"heads.{head}.output"}
    return Output(class_name, f"{output}.", modules)


def _task_heads(name: str, pooler: str) -> dict[Head, Output]:
    choice = _pooled(f"{name}ForMultipleChoice", "choice", pooler, "classifier")
    return token_heads(name) | {"choice": choice}


def _transforming(task: str, head: Head) -> Output:
    ours = {"head.dense": "transform.dense", "head.norm": "transform.norm", "classifier": "output"}
    modules = {theirs: f"heads.{head}.{own}" for theirs, own in ours.items()}
    return Output(f"ModernBertFor{task}", "classifier.", modules)


def _roberta(model_type: str, name: str, vocab_size: int) -> Family:
    return Family(
        model_type,
        _SETTINGS | {"vocab_size": ("vocab_size", vocab_size)},
        _bert_body("roberta"),
        {
            "mlm": masked(
                f"{name}ForMaskedLM", "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"
            ),
            "cls": _pooled(
                f"{name}ForSequenceClassification", "cls", "classifier.dense", "classifier.out_proj"
            ),
            **_task_heads(name, "roberta.pooler.dense"),
        },
        base_prefix="roberta.",
        objective="mlm",
        dropouts=_DROPOUTS,
        storage={r"position_embeddings": "offset"},
        twins={"lm_head.decoder.bias": "lm_head.bias"},
        unused=_UNUSED,
        offset=lambda config: config.get("pad_token_id", 1) + 1,
        counts_offset=True,
    )


def _write_modernbert(arch: Architecture) -> Values:
    bases = {
        "full_attention": arch.positions.rope_base,
        "sliding_attention": arch.positions.local_rope_base,
    }
    kinds = [list(bases)[layer in arch.attention.local_layers] for layer in range(arch.layers)]
    return {
        "layer_types": kinds,
        "local_attention": 2 * arch.attention.local_distance,
        "rope_parameters": {x: {"rope_type": "default", "rope_theta": bases[x]} for x in bases},
        "classifier_pooling": "mean" if arch.head.pooling == "mean" else "cls",
        # Readers older than transformers 5 know only these.
        "global_attn_every_n_layers": 3 if arch.attention.local_layers else 1,
        "global_rope_theta": arch.positions.rope_base,
        "local_rope_theta": arch.positions.local_rope_base,
    }


def _read_modernbert(config: Mapping[str, Any], names: list[str]) -> Values:
    every, rope = config.get("global_attn_every_n_layers", 3), config.get("rope_parameters") or {}
    local = [layer % every > 0 for layer in range(config.get("num_hidden_layers", 22))]
    if config.get("layer_types"):
        local = [kind == "sliding_attention" for kind in config["layer_types"]]

    def base(kind: str, older: str, default: float) -> float:
        return rope.get(kind, {}).get("rope_theta", config.get(older, default))

    return {
        "local_layers": tuple(layer for layer, narrow in enumerate(local) if narrow),
        "local_distance": config.get("local_attention", 128) // 2,
        "rope_base": base("full_attention", "global_rope_theta", 160_000.0),
        "local_rope_base": base("sliding_attention", "local_rope_theta", 10_000.0),
        "pooling": "mean" if config.get("classifier_pooling") == "mean" else "first",
    }


TABLES = {
    "bert": Family(
        "bert",
        _SETTINGS | {"activation": ("hidden_act", "gelu")},
        _bert_body("bert"),
        {
            "mlm": masked(
                "BertForMaskedLM",
                "cls.predictions.transform.dense",
                "cls.predictions.transform.LayerNorm",
                "cls.predictions.decoder",
            ),
            "sp": _pooled("BertForPreTraining", "sp", "bert.pooler.dense", "cls.seq_relationship"),
            "cls": _pooled(
                "BertForSequenceClassification", "cls", "bert.pooler.dense", "classifier"
            ),
            **_task_heads("Bert", "bert.pooler.dense"),
        },
        base_prefix="bert.",
        pooler="bert.pooler.dense",
        objective="mlm",
        dropouts=_DROPOUTS,
        twins={"cls.predictions.decoder.bias": "cls.predictions.bias"},
        unused=_UNUSED,
    ),
    "roberta": _roberta("roberta", "Roberta", 50265),
    "xlm-roberta": _roberta("xlm-roberta", "XLMRoberta", 30522),
    "albert": Family(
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
            **embeddings("albert.embeddings"),
            "albert.encoder.embedding_hidden_mapping_in": "embedding.projection",
            **in_layers(
                "albert.encoder.albert_layer_groups.{}.albert_layers.0",
                ENCODER_BLOCK,
                attention("attention", "query key value dense")
                | {
                    "attention.LayerNorm": "attention_norm",
                    "ffn": "ffn.up",
                    "ffn_output": "ffn.output",
                    "full_layer_layer_norm": "ffn_norm",
                },
            ),
        },
        {
            "mlm": masked(
                "AlbertForMaskedLM",
                "predictions.dense",
                "predictions.LayerNorm",
                "predictions.decoder",
            ),
            "sp": _pooled(
                "AlbertForPreTraining", "sp", "albert.pooler", "sop_classifier.classifier"
            ),
            "cls": _pooled("AlbertForSequenceClassification", "cls", "albert.pooler", "classifier"),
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
        twins={"predictions.decoder.bias": "predictions.bias"},
        unused=_UNUSED,
    ),
    "modernbert": Family(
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
                    "attn.Wqkv": JOINED_QKV,
                    "attn.Wo": "attention.output",
                    "mlp_norm": "ffn_norm",
                    "mlp.Wi": ("ffn.gate", "ffn.up"),
                    "mlp.Wo": "ffn.output",
                },
            ),
            "model.final_norm": "encoder.norm",
        },
        {
            "mlm": Output(
                "ModernBertForMaskedLM",
                "decoder.",
                masked("", "head.dense", "head.norm", "decoder").modules,
            ),
            "cls": _transforming("SequenceClassification", "cls"),
            "tag": _transforming("TokenClassification", "tag"),
            "span": _transforming("QuestionAnswering", "span"),
            "choice": _transforming("MultipleChoice", "choice"),
        },
        base_prefix="model.",
        objective="mlm",
        copies={"classifier_activation": "activation", "classifier_bias": "ffn_bias"},
        dropouts={
            "embedding_dropout": (0.0, ("embedding",)),
            "attention_dropout": (0.0, ("attention", "attention_output")),
            "mlp_dropout": (0.0, ("activation",)),
            "classifier_dropout": (0.0, ("classifier",)),
        },
        write=_write_modernbert,
        read=_read_modernbert,
        names_cls_and_sep=True,
    ),
}
