"""Every flag and config key of TencentPretrain, with its type and its default."""

import json
from pathlib import PurePath
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from pretrainer.core.config import Count, Section, Whole

ProcessorName = Literal[
    "bert", "lm", "mlm", "bilm", "albert", "mt", "t5", "cls", "prefixlm", "gsg", "bart", "cls_mlm",
    "vit", "vilt", "clip", "s2t", "beit", "dalle", "llm_pretrain", "llm_sft",
]  # fmt: skip
TokenizerName = Literal[
    "bert", "bpe", "char", "space", "xlmroberta", "image", "text_image", "virtual", "hfpretrained",
    "vqgan", "multimodal",
]  # fmt: skip
EmbeddingName = Literal[
    "word", "pos", "seg", "sinusoidalpos", "patch", "masked_patch", "speech", "word_patch", "dual"
]
EncoderName = Literal[
    "transformer", "rnn", "lstm", "gru", "birnn", "bilstm", "bigru", "gatedcnn", "dual"
]
ImageStep = Literal["crop", "horizontal_flip", "normalize"]
AudioStep = Literal["normalize_means", "normalize_vars", "ceptral_normalize"]
LogLevel = Literal["ERROR", "INFO", "DEBUG", "NOTSET"]
Fraction = Annotated[float, Field(ge=0, le=1)]
JsonObject = Annotated[
    dict[str, Any], BeforeValidator(lambda x: json.loads(x) if isinstance(x, str) else x)
]


def _require_file_name(name: str) -> str:
    """Refuse a path that ends in no name, since the run folder is named `NAME.runs` after it."""
    if (path := PurePath(name)).name in ("", "..", "~"):
        raise ValueError("name the model itself, such as models/new.bin.")
    return str(path)


OutputPath = Annotated[str, AfterValidator(_require_file_name)]


class SpecAugment(Section):
    """The keys under `specaugment` in a model's JSON config."""

    freq_mask_N: Whole = 0
    freq_mask_F: Whole = 0
    time_mask_N: Whole = 0
    time_mask_T: Whole = 0
    time_mask_p: Fraction = 0.0
    time_warp_W: Whole = 0
    mask_value: float | None = None


class TokenizerFlags(Section):
    tokenizer: TokenizerName = "bert"
    vocab_path: str | None = None
    merges_path: str | None = None
    spm_model_path: str | None = None
    do_lower_case: bool = True
    special_tokens_path: str | None = None
    vqgan_model_path: str | None = None
    vqgan_config_path: str | None = None
    tgt_tokenizer: TokenizerName = "bert"
    tgt_vocab_path: str | None = None
    tgt_merges_path: str | None = None
    tgt_spm_model_path: str | None = None
    tgt_do_lower_case: bool = True


class ModelFlags(Section):
    config_path: str | None = None
    emb_size: Count | None = None
    hidden_size: Count | None = None
    feedforward_size: Count | None = None
    heads_num: Count | None = None
    layers_num: Count | None = None
    decoder_layers_num: Count | None = None
    attention_head_size: Count | None = None
    local_kv_heads_num: Count | None = None
    hidden_act: Literal["gelu", "gelu_fast", "relu", "silu", "linear"] = "gelu"
    max_seq_length: Count = 512
    dropout: float = Field(default=0.1, ge=0, lt=1)
    embedding: tuple[EmbeddingName, ...] = ("word",)
    tgt_embedding: tuple[EmbeddingName, ...] = ("word",)
    encoder: EncoderName = "transformer"
    decoder: Literal["transformer"] | None = None
    target: tuple[Literal["sp", "lm", "mlm", "bilm", "cls", "clr"], ...] = ("mlm",)
    mask: Literal["fully_visible", "causal", "causal_with_prefix", "prefix"] = "fully_visible"
    layernorm: Literal["normal", "t5", "rms"] = "normal"
    layernorm_eps: PositiveFloat = 1e-6
    layernorm_positioning: Literal["pre", "post"] = "post"
    feed_forward: Literal["dense", "gated"] = "dense"
    pooling: Literal["mean", "max", "first", "last"] = "first"
    relative_position_embedding: bool = False
    relative_attention_buckets_num: Count = 32
    rotary_position_embedding: bool = False
    alibi_position_embedding: bool = False
    layer_number_scale: bool = False
    remove_embedding_layernorm: bool = False
    remove_attention_scale: bool = False
    remove_transformer_bias: bool = False
    factorized_embedding_parameterization: bool = False
    parameter_sharing: bool = False
    has_residual_attention: bool = False
    bidirectional: bool = False
    share_embedding: bool = False
    tie_weights: bool = False
    has_lmtarget_bias: bool = False
    prefix_lm_loss: bool = False
    label_smoothing: Fraction | None = None
    ignore_index: bool = False
    kernel_size: Count | None = None
    block_size: Count | None = None
    stream_0: JsonObject = Field(default_factory=dict)
    stream_1: JsonObject = Field(default_factory=dict)
    projection: bool = False
    feature_size: Count | None = None
    vocab_size: Count | None = None
    image_height: Count = 256
    image_width: Count = 256
    patch_size: Count = 16
    channels_num: Count = 3
    image_preprocess: tuple[ImageStep, ...] = ("crop", "normalize")
    image_tokenizer: JsonObject = Field(default_factory=dict)
    sampling_rate: Count = 16_000
    audio_preprocess: tuple[AudioStep, ...] = get_args(AudioStep)
    max_audio_frames: Count = 6000
    audio_feature_size: Count = 80
    conv_layers_num: Count = 2
    conv_channels: tuple[Count, ...] = (1024,)
    conv_kernel_sizes: tuple[Count, ...] = (5, 5)
    specaugment: JsonObject = Field(default_factory=dict)


class DatasetFlags(Section):
    dataset_path: str = "dataset.pt"
    data_processor: ProcessorName = "bert"
    whole_word_masking: bool = False
    span_masking: bool = False
    span_geo_prob: Fraction = 0.2
    span_max_length: Count = 10


class CorpusFlags(Section):
    corpus_path: str | None = None
    json_format_corpus: bool = False
    short_seq_prob: Fraction = 0.1
    full_sentences: bool = False
    sentence_selection_strategy: Literal["lead", "random"] = "lead"
    dup_factor: Count = 5
    dynamic_masking: bool = False
    docs_buffer_size: Count = 100_000
    processes_num: Count = 1


class TrainingFlags(Section):
    pretrained_model_path: str | None = None
    output_model_path: OutputPath = "models/finetuned_model.bin"
    batch_size: Count = 32
    report_steps: Count = 100
    learning_rate: PositiveFloat = 2e-5
    warmup: Fraction = 0.1
    lr_decay: Fraction = 0.5
    decay: Fraction | None = None
    optimizer: Literal["adamw", "adafactor"] = "adamw"
    scheduler: Literal[
        "linear", "cosine", "cosine_with_restarts", "polynomial", "constant",
        "constant_with_warmup", "inverse_sqrt", "tri_stage",
    ] = "linear"  # fmt: skip
    use_adv: bool = False
    adv_type: Literal["fgm", "pgd"] = "fgm"
    fgm_epsilon: PositiveFloat = 1.0
    pgd_k: Count = 3
    pgd_epsilon: PositiveFloat = 1.0
    pgd_alpha: PositiveFloat = 0.3
    log_path: str | None = None
    log_level: LogLevel = "INFO"
    log_file_level: LogLevel = "INFO"
    dry_run: bool = False


class LoraFlags(Section):
    use_lora: bool = False
    lora_pretrained_model_path: str | None = None
    lora_r: Count = 8
    lora_alpha: PositiveFloat = 16
    lora_dropout: Fraction = 0.0


class LaunchFlags(Section):
    world_size: Count = 1
    gpu_ranks: tuple[Whole, ...] = ()
    master_ip: str = "tcp://localhost:12345"
    backend: Literal["nccl", "gloo"] = "nccl"
    deepspeed: bool = False
    deepspeed_config: str = "models/deepspeed_config.json"
    enable_zero3: bool = False
    deepspeed_checkpoint_activations: bool = False
    deepspeed_checkpoint_layers_num: Count = 1
    resume_from_checkpoint: str | None = None
    local_rank: int | None = None
    global_rank: int | None = None
    tensor_model_parallel_size: Count = 1
    pipeline_model_parallel_size: Count = 1
    virtual_pipeline_model_parallel_size: Count | None = None
    distribute_checkpointed_activations: bool = False


class Flags(
    TokenizerFlags, ModelFlags, DatasetFlags, CorpusFlags, TrainingFlags, LoraFlags, LaunchFlags
):
    """All flags: the shared groups, and those below, which only a few scripts take."""

    seed: Whole = 7
    seq_length: Count = 128
    tgt_seq_length: Count = 128
    labels_num: Count | None = None

    total_steps: Count = 100_000
    save_checkpoint_steps: Count = 10_000
    accumulation_steps: Count = 1
    instances_buffer_size: Count = 25_600
    deep_init: bool = False

    train_path: str | None = None
    dev_path: str | None = None
    test_path: str | None = None
    epochs_num: Whole = 3
    soft_targets: bool = False
    soft_alpha: Fraction = 0.5
    batch_size_list: tuple[Count, ...] = (32, 64)
    learning_rate_list: tuple[PositiveFloat, ...] = (3e-5, 1e-4, 3e-4)
    epochs_num_list: tuple[Count, ...] = (3, 5, 8)
    folds_num: Count = 5
    train_features_path: str | None = None
    test_features_path: str | None = None
    dataset_path_list: tuple[str, ...] = ()
    labels_num_list: tuple[Count, ...] = ()
    prompt_path: str = "models/prompts.json"
    prompt_id: str = "chnsenticorp_char"
    temperature: PositiveFloat = 1.0
    eval_steps: Count = 200
    label2id_path: str | None = None
    crf_target: bool = False
    doc_stride: Count = 128
    max_choices_num: Count = 4
    train_answer_path: str | None = None
    dev_answer_path: str | None = None
    task: str | None = None

    load_model_path: str | None = None
    prediction_path: str | None = None
    output_logits: bool = False
    output_prob: bool = False
    beam_width: Count = 10
    top_k: Whole = 70
    top_p: NonNegativeFloat = 0.0
    topn: Count = 15
    whitening_size: Count | None = None
    cand_vocab_path: str | None = None
    word_embedding_path: str | None = None
    samples_num: Count = 10
    prompt: Literal["to_attributes", "to_caption", "to_image"] = "to_attributes"
    text_prefix_path: str | None = None
    image_prefix_path: str | None = None

    delimiter: Literal["char", "space"] = "space"
    output_path: str | None = None
    workers_num: Count = 1
    min_count: Count = 1
    vocab_1: str | None = None
    vocab_2: str | None = None
    old_model_path: str | None = None
    old_vocab_path: str | None = None
    new_vocab_path: str | None = None
    new_model_path: OutputPath | None = None
    model_list_path: tuple[str, ...] = ()
    input_model_path: str | None = None
    input_path: str | None = None
    output_file: str | None = None
    add_column: bool = False
    sample_ratio: Fraction = 1.0
    ext: str = "flac"


def flag_names(*groups: type[Section]) -> str:
    """Return the groups' flags as one string, with spaces around it for concatenation."""
    return "".join(f" {name} " for group in groups for name in group.model_fields)
