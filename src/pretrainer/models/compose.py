"""From the `model` section and an objective's needs to an Architecture."""

from dataclasses import replace
from typing import Any

from pretrainer.core.config import chosen
from pretrainer.core.errors import UserError
from pretrainer.models.config import ModelConfig
from pretrainer.models.families.presets import FAMILIES, IMAGE_STREAM, READS
from pretrainer.models.hf_wrapper.registry import runs_as_foreign
from pretrainer.models.requirements import Needs, require_fit, require_used
from pretrainer.models.rope_scaling import beyond_positions, scaled_anew, stretched, unstretched
from pretrainer.nn.config import POOLING_HEADS, TASK_HEADS, Architecture

# Keys that a loaded model may change, since its weights keep their shapes.
ADJUSTABLE = ("dropout", "rope_base", "rope_scaling", "max_positions", "mask", "pooling", "init")
_NOT_FIELDS = (
    *("path", "size", "stream_0", "stream_1", "tie_streams"),
    *("implementation", "config", "trust_remote_code", "lora", "trainable"),
)
_SIAMESE = {"classifier": "linear", "pooling": "mean"}
_OF_SPEECH = {"speech_channels": "channels", "speech_kernels": "kernel_sizes"}
_OF_TEXT = ("vocab_size", "max_positions", "segments", "pooling")  # an image stream has its own


def _head_count(width: int, group: int) -> int:
    """Aim at heads 64 wide (32 below a width of 128, 128 from 2,048 on)."""
    wanted = 128 if width >= 2048 else 64 if width >= 128 else 32
    counts = [n for n in range(group, width + 1, group) if width % (2 * n) == 0] or [1]
    return min(counts, key=lambda count: abs(width / count - wanted))


def _gated_width(width: int) -> int:
    """Two thirds of the usual 4 * width, rounded up as Llama does."""
    unit = 256 if width >= 256 else 32
    return -(-8 * width // (3 * unit)) * unit


def _sizes(values: dict[str, Any], layers: int, width: int) -> dict[str, int]:
    group = values.get("kv_heads", 1)
    unit = 2 * values.get("heads", group)
    width = values.get("width", -(-width // unit) * unit)
    heads = values.get("heads", _head_count(width, group))
    return {
        "layers": layers,
        "width": width,
        "heads": heads,
        "kv_heads": heads,
        "head_width": width // heads,
        "ffn_width": _gated_width(width) if values.get("gated") else 4 * width,
    }


def _pooling(shape: Architecture, preferred: str) -> str:
    if not POOLING_HEADS & set(shape.targets):
        return "first"
    if shape.encoder != "transformer":
        return "max"
    return preferred if shape.first_sees_all else "last"


def _for_heads(needs: Needs) -> dict[str, Any]:
    values = {"targets": needs.heads, "labels": needs.labels, "label_groups": needs.groups}
    return values | {"problem": needs.problem, "crf": needs.crf}


def _for_media(needs: Needs) -> dict[str, Any]:
    """Return the fields that follow from what the objective gives a model to read."""
    values: dict[str, Any] = {"unequal": needs.unequal}
    if needs.reads == "images":
        values |= {"tie_embeddings": False, "segments": 0, "share_embedding": True}
        values |= {"target_vocab_size": needs.target_vocab_size, "patch_mask": "mlm" in needs.heads}
    return values | ({"patches": needs.patches} if needs.reads != "text beside images" else {})


def _stream(given: dict[str, Any], needs: Needs, layers: int, width: int) -> Architecture:
    """The objective overrides the family, and the user overrides both."""
    encoder = given.get("encoder", needs.encoder)
    own_family = encoder == "transformer" or needs.decoder
    family = given.get("family", needs.family if own_family else "plain")
    values = FAMILIES[family] | {"family": family, "encoder": encoder, "dropout": needs.dropout}
    values |= (
        _for_heads(needs) | {"vocab_size": needs.vocab_size} | (_SIAMESE if needs.dual else {})
    )
    values |= {"mask": needs.mask} if needs.mask else {}
    values |= {"max_positions": needs.positions}
    values = _sizes(values | given, layers, width) | values
    if "embedding_width" in values:
        values["embedding_width"] = min(values["embedding_width"], values["width"])
    if needs.decoder:
        values["decoder_layers"] = given.get("layers", layers)
    if needs.target_vocab_size and needs.decoder:
        values |= {"target_vocab_size": needs.target_vocab_size, "share_embedding": False}
    values |= _for_media(needs)
    if needs.bins:
        values["speech"] = {
            "bins": needs.bins,
            "channels": given.get("speech_channels", 4 * values["width"]),
            "kernel_sizes": given.get("speech_kernels", (5, 5)),
        }
    if "clr" in needs.heads:
        values["feature_size"] = values["width"]
    if "sinusoidal" in given.get("positions", ()):
        values["scale_embeddings"] = True  # or the sinusoids would drown the tokens
    values |= {key: value for key, value in given.items() if key not in _OF_SPEECH}
    shape = Architecture.parse(values | {"tie_embeddings": False})
    if "tie_embeddings" not in given and shape.head_input not in (None, shape.table_width):
        values["tie_embeddings"] = False
    if not values.get("tie_embeddings"):
        values["scale_outputs"] = False
    values["pooling"] = given.get("pooling", _pooling(shape, shape.pooling))
    shape = Architecture.parse(values)
    return scaled_anew(shape, shape.rope_scaling) if shape.rope_scaling else shape


def _streams(
    config: ModelConfig, shared: dict[str, Any], needs: Needs, layers: int, width: int
) -> list[Architecture]:
    """A key that both streams get must have an effect on one of them."""
    owns = [stream.given() if stream else {} for stream in (config.stream_0, config.stream_1)]
    first = _stream(shared | owns[0], needs, layers, width)
    if needs.patches:
        count = 1 + needs.patches.count
        seeing = replace(needs, reads="images", vocab_size=0, positions=count, unequal=None)
        common = {key: value for key, value in shared.items() if key not in _OF_TEXT}
        given = common | IMAGE_STREAM | owns[1] | {"feature_size": first.feature_size}
        second = _stream(given, seeing, layers, width)
    else:
        second = _stream(shared | owns[1], needs, layers, width)
    shapes = [first, second]
    for own, shape in zip(owns, shapes, strict=True):
        require_used(own, shape)
    for key, value in shared.items():
        try:
            require_used({key: value}, second)
        except UserError:
            require_used({key: value}, first)
    return shapes


def _foreign_only() -> UserError:
    return UserError(
        "model.config: these keys are for a model that runs as its own class. Use the keys of "
        "`model` instead, or set model.implementation=transformers."
    )


def compose(config: ModelConfig, needs: Needs, layers: int, width: int) -> Architecture:
    """Describe a new model. `layers` and `width` stand in where the config leaves them open."""
    given = {key: value for key, value in config.given().items() if key not in _NOT_FIELDS}
    foreign = runs_as_foreign(config.family, config.implementation)
    if READS.get(config.family, "text" if foreign else needs.reads) != needs.reads:
        raise UserError(
            f"model.family: {config.family} cannot read {needs.reads} here, as {needs.objective} "
            f"needs. Use {needs.family}."
        )
    if needs.reads == "images" and given.get("vocab_size"):
        raise UserError(f"model.vocab_size: {needs.objective} reads no text. Remove it.")
    if needs.patches and config.tie_streams:
        raise UserError("model.tie_streams: text and images need a stream each. Remove it.")
    if foreign:
        from pretrainer.models.hf_wrapper.config import new_foreign

        given = {"family": needs.family} | given
        sizes = _sizes(given | {"gated": True}, layers, width)
        return new_foreign(given, sizes, config.config or {}, needs)
    if config.config:
        raise _foreign_only()
    if config.encoder == "dual" or "clr" in needs.heads or needs.dual:
        given = {key: value for key, value in given.items() if value != "dual"}
        first, second = _streams(config, given, needs, layers, width)
        tied = chosen(config.tie_streams, needs.dual and first == second)
        shape = first.replace(dual=True, second=None if tied else second)
    else:
        shape = _stream(given, needs, layers, width)
        require_used(given, shape)
    require_fit(shape, needs)
    return shape


def repositioned(config: ModelConfig, loaded: Architecture) -> Architecture:
    """Apply the keys that change how far a loaded model reaches."""
    shape = loaded
    if loaded.second:
        return _both_repositioned(config, loaded.replace(second=None), loaded.second)
    if config.rope_base:
        require_used({"rope_base": config.rope_base}, loaded)
        shape = shape.replace(rope_base=config.rope_base)
    if config.rope_scaling and config.rope_scaling != loaded.rope_scaling:
        shape = shape.replace(**stretched(shape, config.rope_scaling, unstretched(loaded)))
    if config.max_positions and config.max_positions != shape.max_positions:
        if "learned" in loaded.positions:
            raise UserError(
                f"model.max_positions: {config.path} has a table of {loaded.max_positions:,}. "
                "Remove model.max_positions."
            )
        shape = shape.replace(max_positions=config.max_positions)
    if shape.foreign and shape != loaded:
        from pretrainer.models.hf_wrapper.config import changed_foreign

        return changed_foreign(loaded, shape, {})
    return shape


def _both_repositioned(config: ModelConfig, *streams: Architecture) -> Architecture:
    """The keys for rotary positions reach each stream that has them."""
    others = config.replace(rope_base=None, rope_scaling=None)
    rotary = ["rotary" in stream.positions for stream in streams]
    first, second = (
        repositioned(config if has or not any(rotary) else others, stream)
        for stream, has in zip(streams, rotary, strict=True)
    )
    return first.replace(second=second)


def with_rows(shape: Architecture, rows: int) -> Architecture:
    """Return the same model with room for `rows` tokens."""
    if rows <= shape.vocab_size:
        return shape
    if not shape.foreign:
        return shape.replace(vocab_size=rows)
    from pretrainer.models.hf_wrapper.config import changed_foreign

    return changed_foreign(shape, shape.replace(vocab_size=rows), {})


def _long_enough(config: ModelConfig, needs: Needs, shape: Architecture) -> Architecture:
    if problem := beyond_positions(shape, needs.positions, str(config.path)):
        fix = "Lower data.seq_len."
        if "learned" not in shape.positions:
            fix = f"Or lower data.seq_len, or set model.max_positions={needs.positions} to insist."
        raise UserError(f"data.seq_len: {problem} {fix}")
    second = shape.second
    if second and not second.patches:
        second = _long_enough(config, needs, second)
    return shape.replace(max_positions=max(needs.positions, shape.max_positions), second=second)


def _tuned(config: ModelConfig, needs: Needs, loaded: Architecture, known: int) -> dict[str, Any]:
    """Return the fields that say what is trained, and the rows that new special tokens need."""
    grown, first = needs.vocab_size > known, loaded.first_new_token
    trainable = chosen(config.trainable, "adapters" if config.lora else "all")
    if trainable == "adapters" and grown:
        raise UserError(
            f"model.lora: {config.path} gains special tokens, whose rows would stay untrained. Add "
            "model.trainable=new_embeddings, or use a template whose tokens it has."
        )
    new = set(needs.heads) - {*loaded.targets, "sp", *TASK_HEADS}
    if trainable != "all" and new:
        raise UserError(
            f"model.{'lora' if config.lora else 'trainable'}: {config.path} has no {min(new)} "
            "head, and a new one would stay untrained. Remove this key."
        )
    if trainable == "new_embeddings" and not (first or grown):
        raise UserError(
            f"model.trainable: {config.path} has no new tokens. Add some with `pretrainer "
            "tokenizer extend`, or set model.trainable=embeddings."
        )
    return {
        "lora": config.lora,
        "trainable": trainable,
        "vocab_size": max(needs.vocab_size, loaded.vocab_size),
        "first_new_token": first or (known if grown else None),
    }


def _with_heads(
    config: ModelConfig, needs: Needs, loaded: Architecture, changes: dict[str, Any]
) -> Architecture:
    values: dict[str, Any] = loaded.model_dump() | _for_heads(needs)
    if needs.mask and loaded.mask != "fully_visible" and loaded.encoder == "transformer":
        values["mask"] = needs.mask
    if changes.get("dropout", loaded.dropout) != loaded.dropout or changes.get("dropout") == 0:
        changes = changes | {"site_dropouts": ()}  # a new rate replaces the model's own
    values |= changes | _for_media(needs)
    values["patch_mask"] |= loaded.patch_mask
    if loaded.second:
        values["second"] = loaded.second.model_dump() | changes
    shape = Architecture.parse(values | {"tie_embeddings": False})
    if shape.head_input not in (None, shape.table_width):
        values["tie_embeddings"] = False
    if needs.dual and not loaded.dual:
        values |= _SIAMESE | {"pooling": chosen(config.pooling, _pooling(shape, "mean"))}
        values |= {"dual": True, "second": values.copy() if config.tie_streams is False else None}
    elif not (
        POOLING_HEADS & set(needs.heads) and (POOLING_HEADS & set(loaded.targets) or loaded.dual)
    ):
        usual = FAMILIES[loaded.family].get("pooling", "first")
        values["pooling"] = chosen(config.pooling, _pooling(shape, usual))
    return Architecture.parse(values)


def adjust(
    config: ModelConfig, needs: Needs, loaded: Architecture, known_tokens: int | None = None
) -> Architecture:
    """Apply the config to the model at its `path`, refusing what the weights cannot follow.

    A table may have spare rows beyond its `known_tokens`.
    """
    given = {key: value for key, value in config.given().items() if key not in _NOT_FIELDS}
    tuned = _tuned(config, needs, loaded, known_tokens or loaded.vocab_size)
    stored = (
        loaded.model_dump() | tuned | ({"encoder": "dual"} if loaded.dual or needs.dual else {})
    )
    stored |= {key: getattr(loaded.speech, field, None) for key, field in _OF_SPEECH.items()}
    for key in given.keys() - set(ADJUSTABLE):
        if given[key] != stored[key]:
            raise UserError(
                f"model.{key}: {config.path} has {stored[key]}, not {given[key]}. "
                f"Remove model.{key}."
            )
    if config.stream_0 or config.stream_1:
        raise UserError(f"model.stream_0 and stream_1: {config.path} has its own. Remove them.")
    changes = {"dropout": 0.0} if needs.steady else {}
    changes |= {"dropout": needs.dropout} if needs.noisy and not loaded.dropout else {}
    changes |= {key: given[key] for key in ("dropout", "mask", "pooling", "init") if key in given}
    shape = _long_enough(config, needs, repositioned(config, loaded)).replace(**tuned)
    if loaded.foreign:
        from pretrainer.models.hf_wrapper.config import changed_foreign, with_head

        headed = with_head(loaded, needs, changes.keys() - {"dropout"}, str(config.path))
        shape = changed_foreign(headed, shape.replace(**changes), config.config or {})
    elif config.config:
        raise _foreign_only()
    else:
        shape = _with_heads(config, needs, shape, changes)
    require_used(changes, shape)
    require_fit(shape, needs, config.path)
    return shape
