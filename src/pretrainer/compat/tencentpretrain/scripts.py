"""Each script of TencentPretrain: the flags that it takes, and what runs it here."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import PurePath
from typing import Any, NamedTuple

from pretrainer.compat.tencentpretrain import flags
from pretrainer.compat.tencentpretrain.flags import names_of
from pretrainer.compat.tencentpretrain.settings import parse
from pretrainer.core.errors import UserError, suggest
from pretrainer.objectives.config import ALIASES
from pretrainer.parallel.launchers import told_once


class Script(NamedTuple):
    place: str  # module:function, which takes the `arguments` and then the settings
    required: str
    optional: str
    defaults: Mapping[str, Any] = {}
    arguments: tuple[str, ...] = ()


_TEXT, _LAUNCH = names_of(flags.TextFlags), names_of(flags.LaunchFlags)
_MODEL = _TEXT + names_of(flags.ModelFlags, flags.LoraFlags) + " data_processor seq_length "
_TRAINING = _MODEL + names_of(flags.TrainingFlags) + " seed deep_init "
_TUNING = _TRAINING + _LAUNCH + " epochs_num "
_USING = _MODEL + " batch_size seed log_path log_level log_file_level "
_FILES = "load_model_path test_path prediction_path"
_SAMPLING = " top_k top_p temperature tgt_seq_length "
_CLASSES, _SOFT = " labels_num output_logits output_prob ", " soft_targets soft_alpha "
_PROMPT = " prompt_path prompt_id "
# What each task's script takes beside the usual: for training, for predicting, and its defaults.
_TASKS: dict[str, tuple[str, str | None, dict[str, Any]]] = {
    "classifier": (_SOFT, _CLASSES, {}),
    "classifier_multi_label": ("", _CLASSES, {}),
    "classifier_siamese": ("", _CLASSES, {}),
    "classifier_prompt": (_PROMPT, _PROMPT + _CLASSES, {}),
    "classifier_mt": (
        _SOFT,
        " labels_num_list output_logits output_prob ",
        {"output_model_path": "models/multitask_classifier_model.bin"},
    ),
    "regression": ("", "", {}),
    "dbqa": (_SOFT, None, {}),
    "simcse": (" temperature eval_steps ", None, {"temperature": 0.05}),
    "ner": (" crf_target ", " label2id_path crf_target ", {"tokenizer": "space"}),
    "cmrc": (" doc_stride ", " doc_stride ", {"tokenizer": "char"}),
    "c3": (" max_choices_num ", " max_choices_num ", {}),
    "chid": (" max_choices_num ", " max_choices_num ", {"tokenizer": "char"}),
    "text2text": (" tgt_seq_length ", " tgt_seq_length ", {"tgt_seq_length": 32}),
    "image_classifier": ("", _CLASSES, {}),
    "speech2text": (" tgt_seq_length ", " tgt_seq_length beam_width ", {"tgt_seq_length": 50}),
}
_REQUIRED = {
    "classifier_mt": "dataset_path_list",
    "ner": "train_path dev_path label2id_path",
    "chid": "train_path dev_path train_answer_path dev_answer_path",
}
_GRID = " batch_size_list learning_rate_list epochs_num_list test_path "
SCRIPTS = {
    "preprocess": Script(
        "pretraining:preprocess",
        "corpus_path",
        _TEXT
        + names_of(flags.ExampleFlags, flags.CorpusFlags)
        + " seq_length tgt_seq_length seed ",
    ),
    "pretrain": Script(
        "pretraining:pretrain",
        "output_model_path",
        _TRAINING
        + _LAUNCH
        + names_of(flags.ExampleFlags)
        + " total_steps save_checkpoint_steps accumulation_steps instances_buffer_size labels_num ",
    ),
    "import": Script("pretraining:import_file", "", _MODEL + " task label2id_path "),
    "run_classifier_grid": Script(
        "tasks:search_grid", "train_path dev_path", _TUNING + _SOFT + _GRID
    ),
    "run_classifier_cv": Script(
        "tasks:tune",
        "train_path train_features_path",
        _TUNING + _SOFT + " folds_num ",
        {"output_model_path": "models/classifier_model.bin"},
        ("classifier",),
    ),
    "run_classifier_cv_infer": Script(
        "tasks:infer_folds",
        "load_model_path test_path test_features_path",
        _USING + _CLASSES + " folds_num ",
    ),
    "generate_lm": Script("writing:generate_text", _FILES, _USING + _SAMPLING),
    "generate_seq2seq": Script("writing:generate_text", _FILES, _USING + _SAMPLING),
    "generate_talk2face": Script(
        "writing:talk2face",
        "load_model_path",
        _USING + _SAMPLING + " samples_num prompt text_prefix_path image_prefix_path ",
        {"seq_length": 48},
    ),
    "cloze_test": Script("writing:cloze_test", _FILES, _USING + " topn ", {"topn": 10}),
    "extract_features": Script("utilities:extract_features", _FILES, _USING + " whitening_size "),
    "extract_embeddings": Script(
        "utilities:extract_embeddings", "load_model_path word_embedding_path", _TEXT
    ),
    "topn_words_indep": Script(
        "utilities:topn_words_indep", "load_model_path test_path", _TEXT + " topn "
    ),
    "topn_words_dep": Script(
        "utilities:topn_words_dep", "load_model_path test_path", _USING + " topn cand_vocab_path "
    ),
    "build_vocab": Script(
        "utilities:build_vocab", "corpus_path delimiter output_path", "workers_num min_count"
    ),
    "diff_vocab": Script("utilities:diff_vocab", "vocab_1 vocab_2", ""),
    "dynamic_vocab_adapter": Script(
        "utilities:adapt_vocab",
        "old_model_path old_vocab_path new_vocab_path new_model_path",
        "tokenizer",
    ),
    "average_models": Script("utilities:average_models", "model_list_path output_model_path", ""),
    "convert_model_into_blocks": Script(
        "utilities:into_blocks", "input_model_path output_model_path", "block_size"
    ),
    "prepare_librispeech_data": Script(
        "utilities:prepare_librispeech",
        "input_path output_file",
        "add_column sample_ratio ext seed",
    ),
}
for _name, (_training, _predicting, _defaults) in _TASKS.items():
    _task = (ALIASES.get(_name, _name),)
    _tested = " test_path " * (_name not in ("classifier_mt", "chid"))
    SCRIPTS[f"run_{_name}"] = Script(
        "tasks:tune",
        _REQUIRED.get(_name, "train_path dev_path"),
        _TUNING + _tested + _training,
        _defaults,
        _task,
    )
    if _predicting is not None:
        SCRIPTS[f"run_{_name}_infer"] = Script(
            "tasks:infer", _FILES, _USING + _predicting, _defaults, _task
        )
for _name in ("run_classifier", "run_classifier_mt", "generate_lm", "generate_seq2seq"):
    for _end in ("", "_infer")[: 1 + _name.startswith("run")]:
        _own = SCRIPTS[_name + _end]
        SCRIPTS[f"{_name}_deepspeed{_end}"] = _own._replace(
            optional=_own.optional + _LAUNCH, defaults={**_own.defaults, "deepspeed": True}
        )

_ELSEWHERE = {
    "convert_": (
        "every command reads a model of `transformers` as it is, and `pretrainer tencentpretrain "
        "import` makes one."
    ),
    "run_lgb": "docs/guides/tasks.md shows how to stack the feature files with LightGBM.",
}


def _usage() -> str:
    return (
        "usage: pretrainer tencentpretrain SCRIPT [its flags]\n"
        "       pretrainer tencentpretrain import FILE.bin OUT --config_path F --vocab_path F\n\n"
        "Run a command line of TencentPretrain. See docs/guides/tencentpretrain.md.\n\nscripts:\n"
    ) + "\n".join(f"  {name}" for name in sorted(SCRIPTS))


def _without_launcher(words: list[str]) -> list[str]:
    """Of the flags that DeepSpeed's launcher takes before the script, one has a meaning here."""
    flag, _, count = words[0].partition("=")
    if flag == "--num_gpus" and len(words) > 2 - bool(count):
        count, script, *rest = [count, *words[1:]] if count else words[1:]
        return _without_launcher([script, *rest, "--world_size", count])
    if flag.startswith("-"):
        raise UserError(
            f"{flag} cannot be honoured before the script. Choose GPUs with CUDA_VISIBLE_DEVICES, "
            "and give each machine --world_size, its --gpu_ranks and --master_ip."
        )
    return words


def run_script(words: Sequence[str]) -> dict[str, Any]:
    """`words` are a script's name or path, and its flags."""
    if not words or words[0] in ("-h", "--help"):
        return {"text": _usage()}
    words = _without_launcher(list(words))
    name, *rest = PurePath(words[0]).name.removesuffix(".py"), *words[1:]
    if name not in SCRIPTS:
        fixes = [f"Here, {fix}" for start, fix in _ELSEWHERE.items() if name.startswith(start)]
        raise UserError(f"There is no script {name!r}. {[*fixes, suggest(name, SCRIPTS)][0]}")
    script, files = SCRIPTS[name], ("FILE", "OUT") * (name == "import")
    module, _, function = script.place.partition(":")
    with told_once():
        settings, names = parse(
            name, rest, script.optional, script.required, script.defaults, files
        )
    result = getattr(import_module(f"{__package__}.{module}"), function)(
        *script.arguments, *names, settings
    )
    settings.report_unused()
    return result
