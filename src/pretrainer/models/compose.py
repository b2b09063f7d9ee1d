"""From the `model` section and an objective's needs to an Architecture."""

from dataclasses import replace
from typing import Any

from pretrainer.core.config import value_or
from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.config import ModelConfig
from pretrainer.models.families.presets import FAMILIES, FAMILY_MODALITIES, IMAGE_STREAM
from pretrainer.models.hf_wrapper.registry import uses_hf_implementation
from pretrainer.models.requirements import ModelRequirements, require_fit, require_used
from pretrainer.models.rope_scaling import beyond_positions, scaled_anew, stretched, unstretched
from pretrainer.nn.config import POOLING_HEADS, TASK_HEADS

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


def _pooling(arch: Architecture, preferred: str) -> str:
    if not POOLING_HEADS & set(arch.head.kinds):
        return "first"
    if arch.encoder != "transformer":
        return "max"
    return preferred if arch.first_sees_all else "last"


def _for_heads(needs: ModelRequirements) -> dict[str, Any]:
    values = {"targets": needs.heads, "labels": needs.labels, "label_groups": needs.groups}
    return values | {"problem": needs.problem, "crf": needs.crf}


def _for_media(needs: ModelRequirements) -> dict[str, Any]:
    """Return the fields that follow from what the objective gives a model to read."""
    values: dict[str, Any] = {"unequal": needs.export_blocker}
    if needs.modality == "images":
        values |= {"tie_embeddings": False, "segments": 0, "share_embedding": True}
        values |= {"target_vocab_size": needs.target_vocab_size, "patch_mask": "mlm" in needs.heads}
    return values | ({"patches": needs.patches} if needs.modality != "text beside images" else {})


def _stream(
    given: dict[str, Any], needs: ModelRequirements, layers: int, width: int
) -> Architecture:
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
    arch = Architecture.parse(values | {"tie_embeddings": False})
    if "tie_embeddings" not in given and arch.head_input_size not in (None, arch.embedding_size):
        values["tie_embeddings"] = False
    if not values.get("tie_embeddings"):
        values["scale_outputs"] = False
    values["pooling"] = given.get("pooling", _pooling(arch, arch.head.pooling))
    arch = Architecture.parse(values)
    return scaled_anew(arch, arch.positions.rope_scaling) if arch.positions.rope_scaling else arch


def _streams(
    config: ModelConfig, shared: dict[str, Any], needs: ModelRequirements, layers: int, width: int
) -> list[Architecture]:
    """A key that both streams get must have an effect on one of them."""
    owns = [stream.given() if stream else {} for stream in (config.stream_0, config.stream_1)]
    first = _stream(shared | owns[0], needs, layers, width)
    if needs.patches:
        count = 1 + needs.patches.count
        seeing = replace(
            needs, modality="images", vocab_size=0, positions=count, export_blocker=None
        )
        common = {key: value for key, value in shared.items() if key not in _OF_TEXT}
        given = common | IMAGE_STREAM | owns[1] | {"feature_size": first.head.feature_size}
        second = _stream(given, seeing, layers, width)
    else:
        second = _stream(shared | owns[1], needs, layers, width)
    shapes = [first, second]
    for own, arch in zip(owns, shapes, strict=True):
        require_used(own, arch)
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


def compose(config: ModelConfig, needs: ModelRequirements, layers: int, width: int) -> Architecture:
    """Describe a new model. `layers` and `width` stand in where the config leaves them open."""
    given = {key: value for key, value in config.given().items() if key not in _NOT_FIELDS}
    foreign = uses_hf_implementation(config.family, config.implementation)
    if (
        FAMILY_MODALITIES.get(config.family, "text" if foreign else needs.modality)
        != needs.modality
    ):
        raise UserError(
            f"model.family: {config.family} cannot read {needs.modality} here, as {needs.objective} "
            f"needs. Use {needs.family}."
        )
    if needs.modality == "images" and given.get("vocab_size"):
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
        tied = value_or(config.tie_streams, needs.dual and first == second)
        arch = first.with_settings(dual=True, second=None if tied else second)
    else:
        arch = _stream(given, needs, layers, width)
        require_used(given, arch)
    require_fit(arch, needs)
    return arch


def repositioned(config: ModelConfig, loaded: Architecture) -> Architecture:
    """Apply the keys that change how far a loaded model reaches."""
    arch = loaded
    if loaded.second:
        return _both_repositioned(config, loaded.with_settings(second=None), loaded.second)
    if config.rope_base:
        require_used({"rope_base": config.rope_base}, loaded)
        arch = arch.with_settings(rope_base=config.rope_base)
    if config.rope_scaling and config.rope_scaling != loaded.positions.rope_scaling:
        arch = arch.with_settings(**stretched(arch, config.rope_scaling, unstretched(loaded)))
    if config.max_positions and config.max_positions != arch.max_positions:
        if "learned" in loaded.positions.kinds:
            raise UserError(
                f"model.max_positions: {config.path} has a table of {loaded.max_positions:,}. "
                "Remove model.max_positions."
            )
        arch = arch.with_settings(max_positions=config.max_positions)
    if arch.hf_model and arch != loaded:
        from pretrainer.models.hf_wrapper.config import changed_hf_model

        return changed_hf_model(loaded, arch, {})
    return arch


def _both_repositioned(config: ModelConfig, *streams: Architecture) -> Architecture:
    """The keys for rotary positions reach each stream that has them."""
    others = config.replace(rope_base=None, rope_scaling=None)
    rotary = ["rotary" in stream.positions.kinds for stream in streams]
    first, second = (
        repositioned(config if has or not any(rotary) else others, stream)
        for stream, has in zip(streams, rotary, strict=True)
    )
    return first.with_settings(second=second)


def with_rows(arch: Architecture, rows: int) -> Architecture:
    """Return the same model with room for `rows` tokens."""
    if rows <= arch.vocab_size:
        return arch
    if not arch.hf_model:
        return arch.with_settings(vocab_size=rows)
    from pretrainer.models.hf_wrapper.config import changed_hf_model

    return changed_hf_model(arch, arch.with_settings(vocab_size=rows), {})


def _long_enough(config: ModelConfig, needs: ModelRequirements, arch: Architecture) -> Architecture:
    if problem := beyond_positions(arch, needs.positions, str(config.path)):
        fix = "Lower data.seq_len."
        if "learned" not in arch.positions.kinds:
            fix = f"Or lower data.seq_len, or set model.max_positions={needs.positions} to insist."
        raise UserError(f"data.seq_len: {problem} {fix}")
    second = arch.second
    if second and not second.embedding.patches:
        second = _long_enough(config, needs, second)
    return arch.with_settings(max_positions=max(needs.positions, arch.max_positions), second=second)


def _tuned(
    config: ModelConfig, needs: ModelRequirements, loaded: Architecture, known: int
) -> dict[str, Any]:
    """Return the fields that say what is trained, and the rows that new special tokens need."""
    grown, first = needs.vocab_size > known, loaded.finetuning.first_new_token
    trainable = value_or(config.trainable, "adapters" if config.lora else "all")
    if trainable == "adapters" and grown:
        raise UserError(
            f"model.lora: {config.path} gains special tokens, whose rows would stay untrained. Add "
            "model.trainable=new_embeddings, or use a template whose tokens it has."
        )
    new = set(needs.heads) - {*loaded.head.kinds, "sp", *TASK_HEADS}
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
    config: ModelConfig, needs: ModelRequirements, loaded: Architecture, changes: dict[str, Any]
) -> Architecture:
    values: dict[str, Any] = loaded.model_dump() | _for_heads(needs)
    if needs.mask and loaded.mask != "fully_visible" and loaded.encoder == "transformer":
        values["mask"] = needs.mask
    if changes.get("dropout", loaded.dropout) != loaded.dropout or changes.get("dropout") == 0:
        changes = changes | {"site_dropouts": ()}  # a new rate replaces the model's own
    values |= changes | _for_media(needs)
    values["patch_mask"] |= loaded.embedding.patch_mask
    if loaded.second:
        values["second"] = loaded.second.model_dump() | changes
    arch = Architecture.parse(values | {"tie_embeddings": False})
    if arch.head_input_size not in (None, arch.embedding_size):
        values["tie_embeddings"] = False
    if needs.dual and not loaded.dual:
        values |= _SIAMESE | {"pooling": value_or(config.pooling, _pooling(arch, "mean"))}
        values |= {"dual": True, "second": values.copy() if config.tie_streams is False else None}
    elif not (
        POOLING_HEADS & set(needs.heads) and (POOLING_HEADS & set(loaded.head.kinds) or loaded.dual)
    ):
        usual = FAMILIES[loaded.family].get("pooling", "first")
        values["pooling"] = value_or(config.pooling, _pooling(arch, usual))
    return Architecture.parse(values)


def adjust(
    config: ModelConfig,
    needs: ModelRequirements,
    loaded: Architecture,
    known_tokens: int | None = None,
) -> Architecture:
    """Apply the config to the model at its `path`, refusing what the weights cannot follow.

    A table may have spare rows beyond its `known_tokens`.
    """
    given = {key: value for key, value in config.given().items() if key not in _NOT_FIELDS}
    tuned = _tuned(config, needs, loaded, known_tokens or loaded.vocab_size)
    stored = (
        loaded.model_dump() | tuned | ({"encoder": "dual"} if loaded.dual or needs.dual else {})
    )
    stored |= {
        key: getattr(loaded.embedding.speech, field, None) for key, field in _OF_SPEECH.items()
    }
    for key in given.keys() - set(ADJUSTABLE):
        if given[key] != stored[key]:
            raise UserError(
                f"model.{key}: {config.path} has {stored[key]}, not {given[key]}. "
                f"Remove model.{key}."
            )
    if config.stream_0 or config.stream_1:
        raise UserError(f"model.stream_0 and stream_1: {config.path} has its own. Remove them.")
    changes = {"dropout": 0.0} if needs.disables_dropout else {}
    changes |= {"dropout": needs.dropout} if needs.noisy and not loaded.dropout else {}
    changes |= {key: given[key] for key in ("dropout", "mask", "pooling", "init") if key in given}
    arch = _long_enough(config, needs, repositioned(config, loaded)).with_settings(**tuned)
    if loaded.hf_model:
        from pretrainer.models.hf_wrapper.config import changed_hf_model, with_head

        headed = with_head(loaded, needs, changes.keys() - {"dropout"}, str(config.path))
        arch = changed_hf_model(headed, arch.with_settings(**changes), config.config or {})
    elif config.config:
        raise _foreign_only()
    else:
        arch = _with_heads(config, needs, arch, changes)
    require_used(changes, arch)
    require_fit(arch, needs, config.path)
    return arch
