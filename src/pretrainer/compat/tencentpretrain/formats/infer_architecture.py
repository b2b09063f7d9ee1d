"""Finds the `Architecture` that computes the same function as a TencentPretrain checkpoint.

The JSON config describes the body. The output heads and weight tying are read from the tensors.
"""

from pretrainer.compat.tencentpretrain import model_keys
from pretrainer.compat.tencentpretrain.formats import weight_mapping
from pretrainer.compat.tencentpretrain.formats.checkpoint_reader import StateDict
from pretrainer.compat.tencentpretrain.formats.weight_mapping import OUTPUT_LAYERS, Prefixes
from pretrainer.compat.tencentpretrain.settings import Keys, Settings
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.model_io.mapping.hf_config import why_no_hf_class
from pretrainer.models.architecture import Architecture
from pretrainer.models.families import FAMILIES
from pretrainer.nn.config import POOLING_HEADS
from pretrainer.objectives.cls import ClassOptions
from pretrainer.tasks.ner import NO_SPECIAL_TOKENS

# If `transformers` has no class for a model in its nearest family, the others here are tried.
_TEXT_FAMILIES = ("bert", "albert", "gpt2", "llama", "t5", "t5-v1_1", "bart", "pegasus")
# These undo features that a family's preset may have, but TencentPretrain's modules do not.
_BASE_FIELDS: Keys = {
    "init": "normal",
    "embedding_width": None,
    "segments": 0,
    "share_layers": False,
    "scale_outputs": False,
    "attention_key_bias": True,
    "mean_first": False,
    "head_transform": True,
    "tie_embeddings": False,
}


def _stream_fields(settings: Settings, state: StateDict, prefixes: Prefixes) -> Keys:
    fields = _BASE_FIELDS | model_keys.stream_fields(settings)
    media = model_keys.media_embedding(settings)
    # RNNs and CNNs have no attention or feed-forward layers, yet these fields need values.
    hidden_size = fields["width"]
    fillers = {"heads": 1, "kv_heads": 1, "head_width": hidden_size, "ffn_width": 4 * hidden_size}
    fields = fillers | fields
    # TencentPretrain's LayerNorm adds epsilon to the standard deviation, not to the variance.
    power = 2 if fields.get("norm", "layer") == "layer" else 1
    fields["norm_eps"] = float(f"{settings.layernorm_eps**power:.6g}")
    fields["activation"] = settings.hidden_act
    fields["extra_norm"] = state.has_prefix(prefixes.extra_norm)
    positions = fields["positions"]
    if "alibi" in positions:
        warn("TencentPretrain never applies ALiBi, so these weights get none either.")
        positions = tuple(x for x in positions if x != "alibi")
    if "rotary" in positions and settings.decoder:
        reason = (
            "TencentPretrain applies it only in the encoder, and Pretrainer in the decoder too."
        )
        raise settings.unsupported("rotary_position_embedding", reason)
    if "relative" in positions and fields["mask"] == "causal":  # half of the buckets look ahead
        fields["relative_buckets"] //= 2
    stored_sinusoids = f"{prefixes.embedding}pe"
    if "sinusoidal" in positions and stored_sinusoids in state:
        positions = tuple("learned" if x == "sinusoidal" else x for x in positions)
        fields["max_positions"] = max(state.shape(stored_sinusoids)[:-1])
    elif "sinusoidal" in positions:
        fields["sinusoids"] = "fairseq" if media == "speech" else "interleaved"
    fields["positions"] = positions
    fields["vocab_size"] = state.num_rows(prefixes.word_embedding(media))
    if media == "speech":
        channels, kernel_sizes = model_keys.speech_keys(settings).values()
        bins = settings.audio_feature_size
        fields["speech"] = {"bins": bins, "channels": channels, "kernel_sizes": kernel_sizes}
    elif media:
        fields |= {
            "patches": model_keys.image_section(settings),
            "patch_bias": state.has_prefix(f"{prefixes.patch_embedding(media)}projection.bias"),
            "patch_mask": media == "masked_patch",
            "joint_norm": media == "word_patch",
            "segments": 0,
        }
        rows = settings.image_height // settings.patch_size
        columns = settings.image_width // settings.patch_size
        fields.setdefault("max_positions", 1 + rows * columns)
    return fields


def _tagging_fields(settings: Settings, state: StateDict) -> Keys:
    count = state.num_rows("output_layer.weight") - 1  # the last tag is padding
    labels = ClassOptions.parse({"labels": settings.require("label2id_path")}).labels
    if len(labels) != count:
        raise UserError(
            f"--label2id_path lists {len(labels)} tags, and {state.name} has {count}. Name the "
            "file that it was trained with."
        )
    has_crf = state.has_prefix("crf.")
    return {"targets": ("tag",), "labels": labels, "crf": has_crf, "unequal": NO_SPECIAL_TOKENS}


def _task_head_fields(settings: Settings, state: StateDict, task: str | None) -> Keys:
    """Recognise a fine-tuning head by the names and sizes of its tensors."""
    if state.has_prefix("output_layers_2."):  # multi-task classification
        sizes = (state.num_rows(f"output_layers_2.{n}.weight") for n in range(len(state)))
        counts = [size for size in sizes if size]
        labels = tuple(f"task{n}/{x}" for n, count in enumerate(counts) for x in range(count))
        return {"targets": ("cls",), "classifier": "tanh", "labels": labels, "label_groups": counts}
    num_outputs = state.num_rows("output_layer.weight")
    if num_outputs == 1:
        return {"targets": ("choice",), "classifier": "linear"}
    if num_outputs == 2:
        return {"targets": ("span",)}
    if num_outputs:
        is_ner = task == "ner" or (not task and settings.label2id_path)
        return _tagging_fields(settings, state) if is_ner else {}
    hidden_layer, output_layer = weight_mapping.classifier_layers(state)
    if not (num_labels := state.num_rows(f"{output_layer}.weight")):
        return {}
    fields: Keys = {"targets": ("cls",), "labels": tuple(map(str, range(num_labels)))}
    fields["classifier"] = "tanh" if hidden_layer else "linear"
    if num_labels == 1:
        fields |= {"problem": "regression", "labels": ("score",)}
    elif task == "multi_label":
        fields["problem"] = "multi_label"
    return fields


def _head_fields(settings: Settings, state: StateDict, body: Keys, task: str | None) -> Keys:
    """Return the fields for the output heads and the decoder, given the fields of the `body`."""
    fields = _task_head_fields(settings, state, task)
    last_layers = OUTPUT_LAYERS | {"sp": "target.sp.linear_2"}
    targets = [head for head, layer in last_layers.items() if f"{layer}.weight" in state]
    if "bilm" in settings.target and targets == ["lm"]:
        targets = ["bilm"]
    if state.has_prefix("decoder.") and not settings.decoder:
        targets = []
    if "target.clr.logit_scale" in state:
        projection = "target.clr.encoder_0_projection"
        feature_size = state.shape(projection)[1] if projection in state else body["width"]
        fields = {"targets": ("clr",), "feature_size": feature_size}
    fields["targets"] = (*targets, *fields.get("targets", ()))
    if "sp" in targets:
        fields["classifier"] = "tanh"
    if {"cls", "clr"} & set(fields["targets"]):
        fields["pooling"] = settings.pooling
    source_embedding = Prefixes().word_embedding(model_keys.media_embedding(settings))
    embedding = "tgt_embedding.word.embedding.weight" if settings.decoder else source_embedding
    if settings.decoder:
        fields["decoder_layers"] = model_keys.require_size(settings, "decoder_layers_num")
        if body.get("speech"):
            fields["vocab_size"] = state.num_rows(embedding)
        elif not state.is_tied(source_embedding, embedding):
            fields["share_embedding"] = False
    if token_heads := [head for head in targets if head in OUTPUT_LAYERS]:
        layer = weight_mapping.output_layer(state, token_heads[0])
        fields["tie_embeddings"] = state.is_tied(embedding, f"{layer}.weight")
        fields["head_bias"] = f"{layer}.bias" in state
        output_size = state.num_rows(f"{layer}.weight")
        if output_size != (body | fields)["vocab_size"]:
            fields["target_vocab_size"] = output_size
    if "mlm" in targets:  # the MLM head's dense layer has a bias, even if the blocks have none
        fields["ffn_bias"] = True
    return fields


def _streams_are_tied(state: StateDict) -> bool:
    first_stream = [key for key in state if "_0." in key or "_0_layer_norm" in key]
    body = [key for key in first_stream if key.startswith(("embedding.", "encoder."))]
    return all(state.is_tied(key, key.replace("_0", "_1", 1)) for key in body)


def _build_in_family(family: str, fields: Keys) -> Architecture:
    values: Keys = FAMILIES[family] | fields | {"family": family}
    if family == "t5" and fields["tie_embeddings"] and fields.get("norm_position") == "pre":
        # The `transformers` T5 scales a tied head. The imported final norm cancels that.
        values["scale_outputs"] = True
    if "second" in values:
        values["second"] = FAMILIES[family] | values["second"] | {"family": family}
    return Architecture.parse(values)


def infer_architecture(settings: Settings, state: StateDict, task: str | None) -> Architecture:
    """Return the checkpoint's architecture, in a family that `transformers` can load if possible.

    `settings` may describe a dual encoder only if the checkpoint holds one.
    """
    streams = model_keys.split_streams(settings)
    bodies = [
        _stream_fields(stream, state, prefixes)
        for stream, prefixes in zip(streams, weight_mapping.stream_prefixes(settings), strict=True)
    ]
    fields = bodies[0] | _head_fields(settings, state, bodies[0], task)
    if len(streams) > 1:
        tied = bodies[0] == bodies[1] and _streams_are_tied(state)
        second = bodies[1] | {x: fields[x] for x in ("targets", "feature_size") if x in fields}
        for values, stream in zip((fields, second), streams, strict=True):
            values["pooling"] = stream.pooling if "clr" in fields["targets"] else settings.pooling
        fields["dual"] = True
        if not tied or fields["pooling"] != second["pooling"]:
            fields["second"] = second
    pools = POOLING_HEADS & set(fields["targets"]) and fields.get("pooling", "first") != "first"
    if pools and fields["segments"] and len(streams) == 1:
        warn("TencentPretrain's pooling counts a second text twice, Pretrainer's once.")
    nearest = model_keys.nearest_family(settings)
    families = (nearest, *_TEXT_FAMILIES) if nearest in _TEXT_FAMILIES else (nearest,)
    candidates = [_build_in_family(family, fields) for family in families]
    return next((arch for arch in candidates if not why_no_hf_class(arch)), candidates[0])
