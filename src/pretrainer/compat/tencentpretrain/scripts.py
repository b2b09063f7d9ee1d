"""Lists TencentPretrain's scripts with their flags, and runs one from a command line."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import PurePath
from typing import Any, NamedTuple

from pretrainer.compat.tencentpretrain import flags
from pretrainer.compat.tencentpretrain.flags import flag_names
from pretrainer.compat.tencentpretrain.settings import Keys, parse_settings
from pretrainer.core.errors import UserError, suggest
from pretrainer.objectives.config import ALIASES
from pretrainer.parallel.launchers import report_error_once


class Script(NamedTuple):
    """The function that runs a script, and the script's flags as space-separated names."""

    function: str  # `module:function` in commands/, called with `arguments` and then the settings
    required: str
    optional: str
    defaults: Mapping[str, Any] = {}
    arguments: tuple[str, ...] = ()


_TOKENIZER = flag_names(flags.TokenizerFlags)
_LAUNCH = flag_names(flags.LaunchFlags)
_DATASET = flag_names(flags.DatasetFlags)
_MODEL = _TOKENIZER + flag_names(flags.ModelFlags, flags.LoraFlags) + " data_processor seq_length "
_TRAINING = _MODEL + flag_names(flags.TrainingFlags) + " seed deep_init "
_FINETUNING = _TRAINING + _LAUNCH + " epochs_num "
_INFERENCE = _MODEL + " batch_size seed log_path log_level log_file_level "
_FILES = "load_model_path test_path prediction_path"
_SAMPLING = " top_k top_p temperature tgt_seq_length "
_CLASSES = " labels_num output_logits output_prob "
_SOFT = " soft_targets soft_alpha "
_PROMPT = " prompt_path prompt_id "
_GRID = " batch_size_list learning_rate_list epochs_num_list test_path "
# Each task's extra training flags, extra inference flags (None without such a script) and defaults.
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
SCRIPTS = {
    "preprocess": Script(
        "pretraining:preprocess",
        "corpus_path",
        _TOKENIZER + _DATASET + flag_names(flags.CorpusFlags) + " seq_length tgt_seq_length seed ",
    ),
    "pretrain": Script(
        "pretraining:pretrain",
        "output_model_path",
        f"{_TRAINING} {_LAUNCH} {_DATASET} total_steps save_checkpoint_steps accumulation_steps "
        "instances_buffer_size labels_num ",
    ),
    "import": Script("pretraining:import_file", "", _MODEL + " task label2id_path "),
    "run_classifier_grid": Script(
        "finetuning:search_grid", "train_path dev_path", _FINETUNING + _SOFT + _GRID
    ),
    "run_classifier_cv": Script(
        "finetuning:run_task",
        "train_path train_features_path",
        _FINETUNING + _SOFT + " folds_num ",
        {"output_model_path": "models/classifier_model.bin"},
        ("classifier",),
    ),
    "run_classifier_cv_infer": Script(
        "finetuning:infer_folds",
        "load_model_path test_path test_features_path",
        _INFERENCE + _CLASSES + " folds_num ",
    ),
    "generate_lm": Script("generation:generate_text", _FILES, _INFERENCE + _SAMPLING),
    "generate_seq2seq": Script("generation:generate_text", _FILES, _INFERENCE + _SAMPLING),
    "generate_talk2face": Script(
        "generation:talk2face",
        "load_model_path",
        _INFERENCE + _SAMPLING + " samples_num prompt text_prefix_path image_prefix_path ",
        {"seq_length": 48},
    ),
    "cloze_test": Script("generation:cloze_test", _FILES, _INFERENCE + " topn ", {"topn": 10}),
    "extract_features": Script("tools:extract_features", _FILES, _INFERENCE + " whitening_size "),
    "extract_embeddings": Script(
        "tools:extract_embeddings", "load_model_path word_embedding_path", _TOKENIZER
    ),
    "topn_words_indep": Script(
        "tools:topn_words_indep", "load_model_path test_path", _TOKENIZER + " topn "
    ),
    "topn_words_dep": Script(
        "tools:topn_words_dep", "load_model_path test_path", _INFERENCE + " topn cand_vocab_path "
    ),
    "build_vocab": Script(
        "tools:build_vocab", "corpus_path delimiter output_path", "workers_num min_count"
    ),
    "diff_vocab": Script("tools:diff_vocab", "vocab_1 vocab_2", ""),
    "dynamic_vocab_adapter": Script(
        "tools:adapt_vocab",
        "old_model_path old_vocab_path new_vocab_path new_model_path",
        "tokenizer",
    ),
    "average_models": Script("tools:average_models", "model_list_path output_model_path", ""),
    "convert_model_into_blocks": Script(
        "tools:convert_into_blocks", "input_model_path output_model_path", "block_size"
    ),
    "prepare_librispeech_data": Script(
        "tools:prepare_librispeech",
        "input_path output_file",
        "add_column sample_ratio ext seed",
    ),
}
for _name, (_training, _inference, _defaults) in _TASKS.items():
    _task = (ALIASES.get(_name, _name),)
    _required = _REQUIRED.get(_name, "train_path dev_path")
    _test_flag = "" if _name in ("classifier_mt", "chid") else " test_path "
    SCRIPTS[f"run_{_name}"] = Script(
        "finetuning:run_task", _required, _FINETUNING + _test_flag + _training, _defaults, _task
    )
    if _inference is not None:
        SCRIPTS[f"run_{_name}_infer"] = Script(
            "finetuning:infer", _FILES, _INFERENCE + _inference, _defaults, _task
        )
# These are the scripts above with the launch flags added, and with --deepspeed on.
for _name in (
    *("run_classifier_deepspeed", "run_classifier_deepspeed_infer"),
    *("run_classifier_mt_deepspeed", "run_classifier_mt_deepspeed_infer"),
    *("generate_lm_deepspeed", "generate_seq2seq_deepspeed"),
):
    _base = SCRIPTS[_name.replace("_deepspeed", "")]
    SCRIPTS[_name] = _base._replace(
        optional=_base.optional + _LAUNCH, defaults={**_base.defaults, "deepspeed": True}
    )

# Prefixes of scripts that Pretrainer lacks, with what to do instead.
_ALTERNATIVES = {
    "convert_": (
        "Every Pretrainer command reads `transformers` models directly, and `pretrainer "
        "tencentpretrain import` makes one."
    ),
    "run_lgb": "docs/guides/tasks.md shows how to stack the feature files with LightGBM.",
}


def _usage() -> str:
    return (
        "usage: pretrainer tencentpretrain SCRIPT [its flags]\n"
        "       pretrainer tencentpretrain import FILE.bin OUT --config_path F --vocab_path F\n\n"
        "Run a command line of TencentPretrain. See docs/guides/tencentpretrain.md.\n\nscripts:\n"
    ) + "\n".join(f"  {name}" for name in sorted(SCRIPTS))


def _strip_launcher_flags(argv: list[str]) -> list[str]:
    """Turn the DeepSpeed launcher's `--num_gpus` into `--world_size`. Refuse its other flags."""
    flag, _, count = argv[0].partition("=")
    rest = [count, *argv[1:]] if count else argv[1:]
    if flag == "--num_gpus" and len(rest) > 1:
        return _strip_launcher_flags([*rest[1:], "--world_size", rest[0]])
    if flag.startswith("-"):
        raise UserError(
            f"{flag} cannot be honoured before the script. Choose GPUs with CUDA_VISIBLE_DEVICES, "
            "and give each machine --world_size, its --gpu_ranks and --master_ip."
        )
    return argv


def run_script(argv: Sequence[str]) -> Keys:
    """Run a script and return its result. `argv` is the script's name or path, then its flags."""
    if not argv or argv[0] in ("-h", "--help"):
        return {"text": _usage()}
    path, *script_args = _strip_launcher_flags(list(argv))
    name = PurePath(path).name.removesuffix(".py")
    if name not in SCRIPTS:
        fixes = (fix for prefix, fix in _ALTERNATIVES.items() if name.startswith(prefix))
        raise UserError(f"There is no script {name!r}. {next(fixes, suggest(name, SCRIPTS))}")
    script = SCRIPTS[name]
    optional, required = script.optional.split(), script.required.split()
    positionals = ("FILE", "OUT") if name == "import" else ()
    with report_error_once():
        settings, paths = parse_settings(
            name, script_args, optional, required, script.defaults, positionals
        )
    module, _, function = script.function.partition(":")
    command = getattr(import_module(f"{__package__}.commands.{module}"), function)
    result = command(*script.arguments, *paths, settings)
    settings.warn_unused()
    return result
