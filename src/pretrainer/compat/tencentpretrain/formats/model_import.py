"""A checkpoint with its config and its vocabulary, as a model folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrainer.compat.tencentpretrain import model_settings, vocabulary
from pretrainer.compat.tencentpretrain.flags import ModelFlags, TextFlags
from pretrainer.compat.tencentpretrain.settings import NEEDLESS, Settings
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path, value_digest
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.corpus_files import CorpusFiles, File
from pretrainer.data.store.cache import cached
from pretrainer.media.config import AudioFeatureConfig, ImageProcessorConfig
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.models.architecture import Architecture
from pretrainer.objectives.config import ALIASES, OBJECTIVES
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.tokenization.vocab_files import virtual

if TYPE_CHECKING:
    from pretrainer.compat.tencentpretrain.states import State

VERSION = 1  # of the imports in the cache
_TASKS = {"tag": "ner", "span": "extractive_qa", "choice": "multiple_choice"}
_MUST_AGREE = (
    "layers",
    "width",
    "encoder",
    "heads",
    "ffn_width",
    "norm",
    "norm_position",
    "activation",
    "gated",
    "share_layers",
)


def files_digest(*paths: Path) -> str:
    """A preprocessed corpus stores this, so it must not change with the data rules."""
    files = [File(path, str(path), None) for path in paths]
    return CorpusFiles(Corpus(path=".", version=1), files).digest


def is_ours(name: str) -> bool:
    """Say whether this names a run or a model folder, and not a checkpoint of that tool."""
    marked = any(
        (user_path(name) / x).is_file() for x in ("config.json", "run.json", "search.json")
    )
    return marked and not any(user_path(name).glob("tencentpretrain_model*"))


def _medium(
    settings: Settings, arch: Architecture, state: "State"
) -> ImageProcessorConfig | AudioFeatureConfig | None:
    if arch.embedding.speech:
        return AudioFeatureConfig.parse(model_settings.audio_keys(settings))
    if not (arch.image_patches or (model_settings.sees(settings) and settings.vqgan_model_path)):
        return None
    pictures = ImageProcessorConfig.parse({"patches": model_settings.image_keys(settings)})
    # Its fine-tuning never normalises.
    raw = state.has("output_layer_2.") or "normalize" not in settings.image_preprocess
    return pictures.replace(mean=(0.0,) * 3, std=(1.0,) * 3) if raw else pictures


def _require_rows(
    tokenizer: Tokenizer, rows: int, more: bool, state: "State", side: str = ""
) -> None:
    if rows < tokenizer.size or (rows > tokenizer.size and not more):
        raise UserError(
            f"{state.name} has {rows:,} rows for tokens, and the vocabulary has "
            f"{tokenizer.size:,}. "
            f"Give the --{side}vocab_path that it was trained with."
        )


def _tokenizer(settings: Settings, arch: Architecture, state: "State") -> Tokenizer:
    tokenizer = virtual()
    if arch.vocab_size:
        tokenizer = vocabulary.load(settings)
        tokenizer = (
            tokenizer.framed()
            if arch.sees_ahead or arch.head.labels or "cls" in tokenizer.special
            else tokenizer
        )
        _require_rows(
            tokenizer,
            arch.vocab_size,
            model_settings.sees(settings) and not arch.image_patches,
            state,
        )
    if arch.decoder_layers and (
        arch.target_vocab_size or settings.tgt_vocab_path or settings.tgt_spm_model_path
    ):
        beside = user_path(settings.vocab_path or "").with_name("tgt_vocab.txt")
        if not (settings.tgt_vocab_path or settings.tgt_spm_model_path) and beside.is_file():
            notice(f"Taking {beside} for --tgt_vocab_path.")
            settings = settings.overridden({"tgt_vocab_path": str(beside)})
        target = vocabulary.load(settings, "tgt_").framed()
        _require_rows(target, arch.output_size, False, state, "tgt_")
        tokenizer = tokenizer.with_target(target) if not arch.embedding.shared else tokenizer
    if "sinusoidal" in arch.positions.kinds and (pad := vocabulary.pad_id(tokenizer)) in range(
        2, arch.max_positions
    ):
        notice(
            f"Warning: with the pad id {pad}, TencentPretrain gives token {pad - 1} no position. "
            "Here it has one."
        )
    codes = {}
    if settings.vqgan_model_path and (
        arch.embedding.patch_mask or (model_settings.sees(settings) and not arch.image_patches)
    ):
        from pretrainer.model_io.load.vqgan import load_image_tokenizer

        codes = load_image_tokenizer(settings.vqgan_model_path)
    return tokenizer.with_medium(_medium(settings, arch, state), codes)


def _objective(
    settings: Settings, arch: Architecture, state: "State", task: str | None
) -> dict[str, Any] | None:
    """Say what `eval` and `predict` take the model for."""
    if arch.head.label_groups:
        each = enumerate(arch.head.label_groups)
        return {
            "name": "multi_task",
            "tasks": [{"name": f"task{n}", "labels": list(map(str, range(x)))} for n, x in each],
        }
    if arch.head.kinds == ("tag",):
        return {"name": "ner", "framed": False}
    usual = next((_TASKS[head] for head in arch.head.kinds if head in _TASKS), None)
    if state.has(("output_layer_2.", "classifier.")):
        usual = "siamese" if arch.dual else "image_classifier" if arch.embedding.patches else None
    for name in (task, usual, ALIASES.get(settings.data_processor, settings.data_processor)):
        # These need options that no checkpoint has.
        if (
            name
            and name not in ("prompt", "sft")
            and OBJECTIVES[name].heads == arch.head.kinds
            and OBJECTIVES[name].decoder == bool(arch.decoder_layers)
        ):
            return {"name": name}
    return None


def import_model(settings: Settings, name: str, flag: str, out: Path, task: str | None) -> None:
    from pretrainer.compat.tencentpretrain.architecture import architecture
    from pretrainer.compat.tencentpretrain.states import State
    from pretrainer.compat.tencentpretrain.weights import reader
    from pretrainer.model_io.save.export import export_model
    from pretrainer.models.build import build_on_meta

    state = State(name, flag)
    state.merge(state, settings.lora_alpha)
    if adapters := settings.lora_pretrained_model_path:
        state.merge(State(adapters, "--lora_pretrained_model_path"), settings.lora_alpha)
    if settings.encoder == "dual" and not state.has("encoder.encoder_0."):
        settings = settings.stream(0)
    if settings.decoder and task and not OBJECTIVES[task].decoder:
        settings = settings.overridden({"decoder": None})
    if task in (None, "ner") and not settings.given("tokenizer") and settings.label2id_path:
        settings = settings.overridden({"tokenizer": "space"})
    arch = architecture(settings, state, task)
    read, tokenizer = (
        reader(build_on_meta(arch), settings, state),
        _tokenizer(settings, arch, state),
    )
    if tokenizer.target is not tokenizer:
        arch = arch.with_settings(target_vocab_size=tokenizer.target.size)
    training = {
        "objective": _objective(settings, arch, state, task),
        "seq_len": settings.given("seq_length") and min(settings.seq_length, arch.max_positions),
    }
    export_model(
        build_on_meta(arch), tokenizer, out, {k: x for k, x in training.items() if x}, read=read
    )


def _require_agreement(settings: Settings, name: str, trains: bool) -> None:
    """A folder of ours has its own config and vocabulary, which those given must not contradict."""
    if settings.lora_pretrained_model_path:
        raise settings.refusal(
            "lora_pretrained_model_path",
            f"{name} is a model folder. Import its .bin file with the adapters instead.",
        )
    saved = find_model(name, False)
    if saved.arch.vocab_size and vocabulary.tokenizer_keys(settings):
        given, own = vocabulary.load(settings), saved.require_tokenizer()
        splits = not trains and {"tokenizer", "do_lower_case"} & settings.typed.keys()
        if not given.vocabulary.items() <= own.vocabulary.items() or (
            splits and vocabulary.digest(given) != vocabulary.digest(own)
        ):
            raise UserError(f"{name} was trained with another tokenizer. Give its flags, or none.")
    fields, untyped = (
        model_settings.stream_fields(model_settings.streams(x)[0])
        for x in (settings, settings.untyped())
    )
    compared = [key for key in fields if fields[key] != untyped.get(key)]
    compared += [key for key in _MUST_AGREE if key in fields and "config_path" in settings.typed]
    for key in compared:
        if key not in ("dropout", "mask" * trains) and fields[key] != (
            has := saved.arch.setting(key)
        ):
            raise UserError(
                f"{name} has the {key} {has}, and the config or the flags give {fields[key]}. Give "
                "those that it was trained with, or none."
            )


def _key(settings: Settings, files: list[Path], task: str | None) -> str:
    """Name all that changes an import. A run sets its own dropout and length."""
    names = {*TextFlags.model_fields, *ModelFlags.model_fields, "data_processor", "label2id_path"}
    names -= {"config_path", "dropout", "label_smoothing", *NEEDLESS}
    names |= (
        {"lora_pretrained_model_path", "lora_alpha"}
        if settings.lora_pretrained_model_path
        else set()
    )
    values = {key: getattr(settings, key) for key in sorted(names)}
    if "word_patch" in settings.embedding:
        values["seq_length"] = settings.given("seq_length") and settings.seq_length
    named = [user_path(x) for key, x in values.items() if key.endswith("_path") and x]
    digest = files_digest(*filter(Path.is_file, files + named))
    return value_digest(VERSION, digest, values, settings.typed.get("lora_alpha"), task)


def model_folder(
    settings: Settings, flag: str, task: str | None = None, name: str | None = None
) -> str:
    """Return the model that a flag names. A checkpoint of that tool is imported into the cache."""
    name = name or settings.needed(flag)
    if (adapters := settings.lora_pretrained_model_path) and is_ours(adapters):
        notice(f"{adapters} has its base merged in, so it stands for {name} too.")
        name, settings = adapters, settings.overridden({"lora_pretrained_model_path": None})
    if is_ours(name):
        _require_agreement(settings, name, flag == "pretrained_model_path")
        return name
    if not user_path(name).exists():
        raise UserError(f"--{flag}: {name} does not exist. Check the path.")

    from pretrainer.compat.tencentpretrain.states import files_of

    def build(folder: Path) -> None:
        notice(f"Importing {name}")
        import_model(settings, name, f"--{flag}", folder, task)

    return cached(
        "models", _key(settings, files_of(user_path(name)), task), f"importing {name}", build, str
    )
