"""Converts a TencentPretrain checkpoint, with its config and vocabulary, into a model folder."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pretrainer.compat.tencentpretrain import model_keys, tokenizer_keys
from pretrainer.compat.tencentpretrain.flags import ModelFlags, TokenizerFlags
from pretrainer.compat.tencentpretrain.settings import IGNORED_FLAGS, Keys, Settings
from pretrainer.compat.tencentpretrain.tokenizer_keys import load_tokenizer, tokenizer_digest
from pretrainer.core.console import notice, warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path, value_digest
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.corpus_files import CorpusFiles, File
from pretrainer.data.store.cache import cached
from pretrainer.media.config import AudioFeatureConfig, ImageProcessorConfig
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.models.architecture import Architecture
from pretrainer.objectives.config import ALIASES, OBJECTIVES
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pretrainer.compat.tencentpretrain.formats.checkpoint_reader import StateDict

CACHE_VERSION = 1  # part of an imported model's cache key
_TASK_BY_HEAD = {"tag": "ner", "span": "extractive_qa", "choice": "multiple_choice"}
# The fields in which --config_path must agree with a model folder.
_MUST_AGREE = (
    *("layers", "width", "encoder", "heads", "ffn_width", "norm", "norm_position"),
    *("activation", "gated", "share_layers"),
)


def files_digest(*paths: Path) -> str:
    """Hash files. A dataset archive stores the result, so it always follows data version 1."""
    files = [File(path, str(path), None) for path in paths]
    return CorpusFiles(Corpus(path=".", version=1), files).digest


def is_model_folder(name: str) -> bool:
    """Return whether `name` is a run or a model folder, and not a TencentPretrain checkpoint."""
    path = user_path(name)
    has_config = any((path / x).is_file() for x in ("config.json", "run.json", "search.json"))
    return has_config and not any(path.glob("tencentpretrain_model*"))


def _image_config(
    settings: Settings, arch: Architecture, state: "StateDict"
) -> ImageProcessorConfig | None:
    if not (
        arch.image_patches or (model_keys.reads_images(settings) and settings.vqgan_model_path)
    ):
        return None
    config = ImageProcessorConfig.parse({"patches": model_keys.image_section(settings)})
    # TencentPretrain's fine-tuning script never normalises images.
    if state.has_prefix("output_layer_2.") or "normalize" not in settings.image_preprocess:
        return config.replace(mean=(0.0,) * 3, std=(1.0,) * 3)
    return config


def _check_vocab_size(
    tokenizer: Tokenizer, rows: int, allow_extra: bool, state: "StateDict", side: str = ""
) -> None:
    if rows < tokenizer.size or (rows > tokenizer.size and not allow_extra):
        raise UserError(
            f"{state.name} has {rows:,} rows for tokens, and the vocabulary has "
            f"{tokenizer.size:,}. Give the --{side}vocab_path that it was trained with."
        )


def _import_processor(settings: Settings, arch: Architecture, state: "StateDict") -> Processor:
    """Build the model's processor from the flags, and check its vocabularies against `state`."""
    tokenizer = target_tokenizer = None
    if arch.vocab_size:
        tokenizer = load_tokenizer(settings)
        if arch.sees_ahead or arch.head.labels or "cls" in tokenizer.special_ids:
            tokenizer = tokenizer.with_end_token()
        has_vq_rows = model_keys.reads_images(settings) and not arch.image_patches
        _check_vocab_size(tokenizer, arch.vocab_size, has_vq_rows, state)
    if arch.decoder_layers:
        has_target_flag = settings.tgt_vocab_path or settings.tgt_spm_model_path
        if arch.target_vocab_size or has_target_flag:
            sibling = user_path(settings.vocab_path or "").with_name("tgt_vocab.txt")
            if not has_target_flag and sibling.is_file():
                notice(f"Taking {sibling} for --tgt_vocab_path.")
                settings = settings.with_overrides({"tgt_vocab_path": str(sibling)})
            target = load_tokenizer(settings, "tgt_").with_end_token()
            _check_vocab_size(target, arch.output_vocab_size, False, state, "tgt_")
            if not arch.embedding.shared:
                target_tokenizer = target
    pad = tokenizer_keys.pad_id(tokenizer)
    if "sinusoidal" in arch.positions.kinds and 2 <= pad < arch.max_positions:
        warn(
            f"with the pad id {pad}, TencentPretrain gives token {pad - 1} no position "
            "embedding. Pretrainer gives it one."
        )
    processor = Processor(tokenizer, target_tokenizer)
    if arch.embedding.speech:
        audio_config = AudioFeatureConfig.parse(model_keys.audio_section(settings))
        return replace(processor, audio_config=audio_config)
    if settings.vqgan_model_path and (
        arch.embedding.patch_mask or (model_keys.reads_images(settings) and not arch.image_patches)
    ):
        from pretrainer.model_io.load.vqgan import load_image_tokenizer

        image_tokenizer = load_image_tokenizer(settings.vqgan_model_path)
        processor = replace(processor, image_tokenizer=image_tokenizer)
    return replace(processor, image_config=_image_config(settings, arch, state))


def _infer_objective(
    settings: Settings, arch: Architecture, state: "StateDict", task: str | None
) -> Keys | None:
    """Return the `objective` section that `eval` and `predict` should assume for the model."""
    if arch.head.label_groups:
        tasks = [
            {"name": f"task{index}", "labels": list(map(str, range(count)))}
            for index, count in enumerate(arch.head.label_groups)
        ]
        return {"name": "multi_task", "tasks": tasks}
    if arch.head.kinds == ("tag",):
        return {"name": "ner", "framed": False}
    guess = next((_TASK_BY_HEAD[head] for head in arch.head.kinds if head in _TASK_BY_HEAD), None)
    if state.has_prefix(("output_layer_2.", "classifier.")):
        guess = "siamese" if arch.dual else "image_classifier" if arch.embedding.patches else None
    for name in (task, guess, ALIASES.get(settings.data_processor, settings.data_processor)):
        if not name or name in ("prompt", "sft"):  # these need options that no checkpoint has
            continue
        objective = OBJECTIVES[name]
        if objective.heads == arch.head.kinds and objective.decoder == bool(arch.decoder_layers):
            return {"name": name}
    return None


def import_model(settings: Settings, name: str, flag: str, out: Path, task: str | None) -> None:
    """Convert the checkpoint `name` into the model folder `out`. Errors call it by `flag`."""
    from pretrainer.compat.tencentpretrain.formats.checkpoint_reader import StateDict
    from pretrainer.compat.tencentpretrain.formats.infer_architecture import infer_architecture
    from pretrainer.compat.tencentpretrain.formats.weight_mapping import weight_reader
    from pretrainer.model_io.save.export import export_model
    from pretrainer.models.build import build_on_meta

    state = StateDict(name, flag)
    state.merge_lora(state, settings.lora_alpha)
    if adapters := settings.lora_pretrained_model_path:
        state.merge_lora(StateDict(adapters, "--lora_pretrained_model_path"), settings.lora_alpha)
    if settings.encoder == "dual" and not state.has_prefix("encoder.encoder_0."):
        settings = settings.stream(0)
    if settings.decoder and task and not OBJECTIVES[task].decoder:
        settings = settings.with_overrides({"decoder": None})
    if task in (None, "ner") and not settings.is_set("tokenizer") and settings.label2id_path:
        settings = settings.with_overrides({"tokenizer": "space"})
    arch = infer_architecture(settings, state, task)
    read = weight_reader(build_on_meta(arch), settings, state)
    processor = _import_processor(settings, arch, state)
    if processor.target_tokenizer:
        arch = arch.with_settings(target_vocab_size=processor.target_tokenizer.size)
    metadata: Keys = {}
    if objective := _infer_objective(settings, arch, state, task):
        metadata["objective"] = objective
    if settings.is_set("seq_length"):
        metadata["seq_len"] = min(settings.seq_length, arch.max_positions)
    export_model(build_on_meta(arch), processor, out, metadata, read=read)


def _check_matches_folder(settings: Settings, name: str, for_training: bool) -> None:
    """Refuse flags that contradict the config or the vocabulary in the model folder `name`."""
    if settings.lora_pretrained_model_path:
        reason = f"{name} is a model folder. Import its .bin file with the adapters instead."
        raise settings.unsupported("lora_pretrained_model_path", reason)
    source = find_model(name, False)
    if source.arch.vocab_size and tokenizer_keys.tokenizer_section(settings):
        given, stored = load_tokenizer(settings), source.require_tokenizer()
        matches = given.vocabulary.items() <= stored.vocabulary.items()
        # Training may split text in another way, but inference may not.
        if not for_training and {"tokenizer", "do_lower_case"} & settings.cli_flags.keys():
            matches = matches and tokenizer_digest(given) == tokenizer_digest(stored)
        if not matches:
            raise UserError(f"{name} was trained with another tokenizer. Give its flags, or none.")
    fields, fields_without_flags = (
        model_keys.stream_fields(model_keys.split_streams(x)[0])
        for x in (settings, settings.without_cli_flags())
    )
    compared = [key for key in fields if fields[key] != fields_without_flags.get(key)]
    if "config_path" in settings.cli_flags:
        compared += [key for key in _MUST_AGREE if key in fields]
    may_differ = ("dropout", "mask") if for_training else ("dropout",)
    for key in compared:
        if key not in may_differ and fields[key] != source.arch.setting(key):
            raise UserError(
                f"{name} has the {key} {source.arch.setting(key)}, and the config or the flags "
                f"give {fields[key]}. Give those that it was trained with, or none."
            )


def _cache_key(settings: Settings, files: list[Path], task: str | None) -> str:
    """Hash everything that affects an import. A run sets its own dropout and sequence length."""
    names = {*TokenizerFlags.model_fields, *ModelFlags.model_fields}
    names |= {"data_processor", "label2id_path"}
    names -= {"config_path", "dropout", "label_smoothing", *IGNORED_FLAGS}
    if settings.lora_pretrained_model_path:
        names |= {"lora_pretrained_model_path", "lora_alpha"}
    values = {key: getattr(settings, key) for key in sorted(names)}
    if "word_patch" in settings.embedding:
        values["seq_length"] = settings.is_set("seq_length") and settings.seq_length
    paths = [user_path(value) for key, value in values.items() if key.endswith("_path") and value]
    digest = files_digest(*filter(Path.is_file, files + paths))
    return value_digest(CACHE_VERSION, digest, values, settings.cli_flags.get("lora_alpha"), task)


def resolve_model(
    settings: Settings, flag: str, task: str | None = None, name: str | None = None
) -> str:
    """Return the model folder for `name`, which defaults to the value of `flag`.

    A TencentPretrain checkpoint is first imported into the cache.
    """
    name = name or settings.require(flag)
    adapters = settings.lora_pretrained_model_path
    if adapters and is_model_folder(adapters):
        notice(f"{adapters} has its base model merged in, so it is used in place of {name}.")
        name = adapters
        settings = settings.with_overrides({"lora_pretrained_model_path": None})
    if is_model_folder(name):
        _check_matches_folder(settings, name, flag == "pretrained_model_path")
        return name
    if not user_path(name).exists():
        raise UserError(f"--{flag}: {name} does not exist. Check the path.")

    from pretrainer.compat.tencentpretrain.formats.checkpoint_reader import weight_files

    def build(folder: Path) -> None:
        notice(f"Importing {name}")
        import_model(settings, name, f"--{flag}", folder, task)

    key = _cache_key(settings, weight_files(user_path(name)), task)
    return cached("models", key, f"importing {name}", build, str)
