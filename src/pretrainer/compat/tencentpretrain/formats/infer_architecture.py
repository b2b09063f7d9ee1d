"""The Architecture that computes what a checkpoint does. Its tensors decide the heads and ties."""

from typing import Any

from pretrainer.compat.tencentpretrain import model_settings
from pretrainer.compat.tencentpretrain.model_settings import Fields
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.compat.tencentpretrain.states import State
from pretrainer.compat.tencentpretrain.weights import OUTPUTS, Home, head_of, homes
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.model_io.mapping.hf_config import why_no_hf_class
from pretrainer.models.architecture import Architecture
from pretrainer.models.families.presets import FAMILIES
from pretrainer.nn.config import POOLING_HEADS, Head
from pretrainer.objectives.cls import Classes
from pretrainer.tasks.ner import UNFRAMED

_KIN = ("bert", "albert", "gpt2", "llama", "t5", "t5-v1_1", "bart", "pegasus")
# What a preset may have, and that tool's modules do not.
_PLAIN: Fields = {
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
_ONE_LAYER: dict[int, Head] = {1: "choice", 2: "span"}  # by its outputs; any more are tags


def _stream(settings: Settings, state: State, home: Home) -> Fields:
    fields, kind = _PLAIN | model_settings.stream_fields(settings), model_settings.medium(settings)
    fields = {
        "heads": 1,
        "kv_heads": 1,
        "head_width": fields["width"],
        "ffn_width": 4 * fields["width"],
    } | fields
    # That tool adds its epsilon to the deviation, and we add ours to the variance.
    power = 2 if fields.get("norm", "layer") == "layer" else 1
    fields |= {
        "norm_eps": float(f"{settings.layernorm_eps**power:.6g}"),
        "activation": settings.hidden_act,
    }
    fields["extra_norm"] = state.has(home.extra_norm)
    positions = fields["positions"]
    if "alibi" in positions:
        notice("Warning: TencentPretrain never applies ALiBi, so these weights get none either.")
        positions = tuple(x for x in positions if x != "alibi")
    if "rotary" in positions and settings.decoder:
        raise settings.refusal(
            "rotary_position_embedding", "it rotates only the encoder there, and both stacks here."
        )
    if "relative" in positions and fields["mask"] == "causal":  # half of the buckets look ahead
        fields["relative_buckets"] //= 2
    if "sinusoidal" in positions and (stored := f"{home.embedding}pe") in state:
        positions = tuple("learned" if x == "sinusoidal" else x for x in positions)
        fields["max_positions"] = max(state.shape(stored)[:-1])
    elif "sinusoidal" in positions:
        fields["sinusoids"] = "fairseq" if kind == "speech" else "interleaved"
    fields |= {"positions": positions, "vocab_size": _rows(state, home.words(kind))}
    if kind == "speech":
        channels, sizes = model_settings.speech_keys(settings).values()
        fields["speech"] = {
            "bins": settings.audio_feature_size,
            "channels": channels,
            "kernel_sizes": sizes,
        }
    elif kind:
        count = (settings.image_height // settings.patch_size) * (
            settings.image_width // settings.patch_size
        )
        fields |= {
            "patches": model_settings.image_keys(settings),
            "patch_bias": state.has(f"{home.patches(kind)}projection.bias"),
        }
        fields |= {
            "patch_mask": kind == "masked_patch",
            "joint_norm": kind == "word_patch",
            "segments": 0,
        }
        fields.setdefault("max_positions", 1 + count)
    return fields


def _rows(state: State, key: str) -> int:
    return state.shape(key)[0] if key in state else 0


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _tags(settings: Settings, state: State) -> Fields:
    count, labels = (
        _rows(state, "output_layer.weight") - 1,
        Classes.parse({"labels": settings.needed("label2id_path")}).labels,
    )
    if len(labels) != count:
        raise UserError(
            f"--label2id_path lists {len(labels)} tags, and {state.name} has {count}. Name its own."
        )
    return {"targets": ("tag",), "labels": labels, "crf": state.has("crf."), "unequal": UNFRAMED}


def _task_head(settings: Settings, state: State, task: str | None) -> Fields:
    if state.has("output_layers_2."):
        counts = [
            count
            for n in range(len(state))
            if (count := _rows(state, f"output_layers_2.{n}.weight"))
        ]
        labels = tuple(f"task{n}/{x}" for n, count in enumerate(counts) for x in range(count))
        return {"targets": ("cls",), "classifier": "tanh", "labels": labels, "label_groups": counts}
    if count := _rows(state, "output_layer.weight"):
        if count not in _ONE_LAYER:
            return (
                _tags(settings, state)
                if task == "ner" or (not task and settings.label2id_path)
                else {}
            )
        return {"targets": (_ONE_LAYER[count],)} | ({"classifier": "linear"} if count == 1 else {})
    if not (count := _rows(state, f"{head_of(state)[1]}.weight")):
        return {}
    fields: Fields = {"targets": ("cls",), "labels": _numbered(count)}
    fields["classifier"] = "tanh" if head_of(state)[0] else "linear"
    if count == 1:
        return fields | {"problem": "regression", "labels": ("score",)}
    return fields | ({"problem": "multi_label"} if task == "multi_label" else {})


def _heads(settings: Settings, state: State, fields: Fields, task: str | None) -> Fields:
    found: Fields = _task_head(settings, state, task)
    last = OUTPUTS | {"sp": "target.sp.linear_2"}
    targets = [head for head, layer in last.items() if f"{layer}.weight" in state]
    if "bilm" in settings.target and targets == ["lm"]:
        targets = ["bilm"]
    if state.has("decoder.") and not settings.decoder:
        targets = []
    if "target.clr.logit_scale" in state:
        projection = "target.clr.encoder_0_projection"
        found = {
            "targets": ("clr",),
            "feature_size": state.shape(projection)[1] if projection in state else fields["width"],
        }
    found["targets"] = (*targets, *found.get("targets", ()))
    if "sp" in targets:
        found["classifier"] = "tanh"
    if {"cls", "clr"} & set(found["targets"]):
        found["pooling"] = settings.pooling
    if settings.decoder:
        found |= {"decoder_layers": model_settings.size(settings, "decoder_layers_num")}
    source = Home().words(model_settings.medium(settings))
    table = "tgt_embedding.word.embedding.weight" if settings.decoder else source
    if settings.decoder and fields.get("speech"):
        found["vocab_size"] = _rows(state, table)
    elif settings.decoder and not state.same(source, table):
        found["share_embedding"] = False
    if written := next((OUTPUTS[head] for head in targets if head in OUTPUTS), None):
        written = written if state.has(written) else OUTPUTS["lm"]
        found |= {
            "tie_embeddings": state.same(table, f"{written}.weight"),
            "head_bias": f"{written}.bias" in state,
        }
        if (rows := _rows(state, f"{written}.weight")) != (fields | found)["vocab_size"]:
            found["target_vocab_size"] = rows
    if "mlm" in targets:  # whose layer has a bias, even if the blocks have none
        found["ffn_bias"] = True
    return found


def _tied_streams(state: State) -> bool:
    firsts = [key for key in state if "_0." in key or "_0_layer_norm" in key]
    body = [key for key in firsts if key.startswith(("embedding.", "encoder."))]
    return all(state.same(key, key.replace("_0", "_1", 1)) for key in body)


def _in_family(name: str, fields: Fields) -> Architecture:
    values: dict[str, Any] = FAMILIES[name] | fields | {"family": name}
    if name == "t5" and fields["tie_embeddings"] and fields.get("norm_position") == "pre":
        values["scale_outputs"] = True  # as its class has it; the last norm makes up for that
    if "second" in values:
        values["second"] = FAMILIES[name] | values["second"] | {"family": name}
    return Architecture.parse(values)


def architecture(settings: Settings, state: State, task: str | None = None) -> Architecture:
    """`settings` must have no streams if the checkpoint has none."""
    each = [
        _stream(x, state, home)
        for x, home in zip(model_settings.streams(settings), homes(settings), strict=True)
    ]
    fields = each[0] | _heads(settings, state, each[0], task)
    if len(each) > 1:
        tied = each[0] == each[1] and _tied_streams(state)
        for own, stream in zip((fields, each[1]), model_settings.streams(settings), strict=True):
            own["pooling"] = stream.pooling if "clr" in fields["targets"] else settings.pooling
        second = each[1] | {key: fields[key] for key in fields.keys() & {"targets", "feature_size"}}
        tied &= fields["pooling"] == second["pooling"]
        fields |= {"dual": True} | ({} if tied else {"second": second})
    if (
        POOLING_HEADS & set(fields["targets"])
        and fields.get("pooling", "first") != "first"
        and fields["segments"]
        and len(each) == 1
    ):
        notice(
            "Warning: TencentPretrain's pooling counts a second text twice. Here each token counts "
            "once."
        )
    nearest = model_settings.family(settings)
    kin = [_in_family(name, fields) for name in (nearest, *_KIN * (nearest in _KIN))]
    return next((arch for arch in kin if not why_no_hf_class(arch)), kin[0])
