"""Using a model: text in, and text or vectors out."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.api import Name
from pretrainer.api.multimodal import Files, draw_or_caption, loaded, located_media
from pretrainer.core.errors import BadRecord, UserError
from pretrainer.core.files import new_file

if TYPE_CHECKING:
    from pretrainer.model_io.load.pretrained import PretrainedSource

Messages = list[dict[str, str]]
USES = {"lm": "generate", "mlm": "fill-mask"}  # the command for each head
LONGEST_REPLY = 512  # tokens, unless max_new_tokens says otherwise


def checked_texts(given: str | Sequence[str]) -> list[str]:
    from pretrainer.data.io.text_stream import find_damage

    texts = [given] if isinstance(given, str) else list(given)
    if not texts or any(map(find_damage, texts)):
        raise UserError("Give at least one text, in your terminal's encoding.")
    return texts


def _find(name: Name, head: str, trusted: bool) -> "PretrainedSource":
    from pretrainer.model_io.load.pretrained import find_model

    saved = find_model(os.fspath(name), True, trusted)
    if saved.arch.modality != "text":
        raise UserError(
            f"{saved.name} reads {saved.arch.modality}, and `{USES[head]}` gives text. "
            "Use another model, or `pretrainer predict` or `embed`."
        )
    if head not in saved.arch.head.kinds:
        others = [USES[other] for other in saved.arch.head.kinds if other in USES]
        raise UserError(
            f"{saved.name} has no {head} head, which `{USES[head]}` needs. "
            f"Use another model, or `pretrainer {[*others, 'embed'][0]}`."
        )
    return saved


def _texts_or_images(texts: str | Sequence[str], images: Files | None) -> list[str]:
    if images and texts:
        raise UserError("Give either texts or --images.")
    return [] if images else checked_texts(texts)


def generate(
    model: Name,
    prompts: str | Sequence[str] = (),
    *,
    images: Files | None = None,
    out: Name | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    **decoding: Any,
) -> dict[str, Any]:
    """Continue, translate or answer each prompt. `texts` holds the results, and `text` the first.

    `decoding` takes max_new_tokens, temperature, top_k, top_p, beams, seed and batch_size.
    A model of `dalle` draws each prompt into the folder `out`, or captions each of `images`.
    """
    from pretrainer.inference.config import Decoding, with_defaults

    options, texts = Decoding.parse(decoding), _texts_or_images(prompts, images)
    saved = _find(model, "lm", trust_remote_code)
    if saved.require_tokenizer().codebook:
        return draw_or_caption(saved, texts, images, out, options, device)
    if images or out:
        raise UserError(f"{saved.name} knows no images. Remove --images and --out.")
    network, tokenizer = loaded(saved, device)
    from pretrainer.inference.generate import continue_texts
    from pretrainer.inference.prompts import answers

    answering = answers(saved.arch, saved.training)
    options = with_defaults(options, saved.generation_defaults)
    texts = continue_texts(network, tokenizer, texts, options, answering)
    return {"text": texts[0], "texts": texts, "continues": not answering}


def fill_mask(
    model: Name,
    texts: str | Sequence[str],
    *,
    top_k: int = 5,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Guess the token behind each `[MASK]`. `masks[text][mask]` lists the `top_k` guesses."""
    from pretrainer.inference.config import Filling

    options, texts = Filling.parse({"top_k": top_k}), checked_texts(texts)
    network, tokenizer = loaded(_find(model, "mlm", trust_remote_code), device)
    tokenizer.require(["mask"], "mlm")
    from pretrainer.inference.text_encoder import fill_masks

    return fill_masks(network, tokenizer, texts, options.top_k)


def embed(
    model: Name,
    texts: str | Sequence[str] = (),
    *,
    images: Files | None = None,
    pooling: str = "auto",
    normalize: bool = False,
    whiten: int | None = None,
    out: Name | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Pool the encoder's last states into a vector for each text or image.

    CLIP's are projected, so that the two kinds compare. `whiten` keeps so many decorrelated
    directions of all the vectors. `out` is a .npy file to write.
    """
    from pretrainer.core.config import value_or
    from pretrainer.inference.config import Embedding
    from pretrainer.model_io.load.pretrained import find_model
    from pretrainer.model_io.sentence_modules import read_settings

    options = Embedding.parse({"pooling": pooling, "normalize": normalize, "whiten": whiten})
    texts = _texts_or_images(texts, images)
    path = None if out is None else new_file(out, "--out", ".npy")
    saved, given = (
        find_model(os.fspath(model), True, trust_remote_code),
        "images" if images else "text",
    )
    if trained := saved.training.get("objective", {}).get("pooling"):
        options = options.replace(pooling=value_or(options.pooling, trained))
    limit = saved.arch.max_positions
    if options.pooling == "auto" and (own := read_settings(saved.folder, saved.name)):
        options = options.replace(pooling=own.pooling, normalize=normalize or own.normalize)
        limit = min(limit, own.max_length or limit)
    if saved.arch.modality not in (given, "text beside images"):
        raise UserError(
            f"{saved.name} reads {saved.arch.modality}, not {given} alone. Use another model."
        )
    corpora = located_media(images, saved, "--images") if images else []
    network, tokenizer = loaded(saved, device)
    from pretrainer.core.npy import save_vectors
    from pretrainer.inference.text_encoder import embed_texts, whitened
    from pretrainer.inference.vision import embed_images

    result: dict[str, Any] = {}
    if corpora:
        result["sources"], vectors = embed_images(network, tokenizer, corpora, options)
    else:
        vectors = embed_texts(network, tokenizer, texts, options, limit)
    vectors = whitened(vectors, options.whiten) if options.whiten else vectors
    result |= {"count": len(vectors), "width": vectors.shape[1]}
    if path is None:
        return result | {"embeddings": vectors.tolist()}
    save_vectors(vectors, path)
    return result | {"path": str(path)}


def _turns(messages: str | Sequence[Mapping[str, str]]) -> Messages:
    from pretrainer.data.readers.chat_turns import message_of
    from pretrainer.tokenization.chat import SCORED

    try:
        given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        turns = [message_of(turn, frozenset()) for turn in given]
    except BadRecord as fault:
        raise UserError(f"messages: {fault.problem}.") from None
    if not turns or turns[-1]["role"] not in ("user", "tool"):
        raise UserError("messages: there is nothing to reply to. End them with a user's turn.")
    return [{key: x for key, x in turn.items() if key != SCORED} for turn in turns]


def open_chat(
    model: Name,
    *,
    template: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    **decoding: Any,
) -> Callable[[Messages], str]:
    """Load a model once, and return the function that gives its replies."""
    from pretrainer.inference.chat import Partner
    from pretrainer.inference.config import Decoding, with_defaults
    from pretrainer.model_io.load.pretrained import find_model

    options = Decoding.parse({"max_new_tokens": LONGEST_REPLY} | decoding)
    saved = find_model(os.fspath(model), True, trust_remote_code)
    partner = Partner(saved, template, device)
    options = with_defaults(options, saved.generation_defaults)
    return lambda messages: partner.reply(_turns(messages), options)


def chat(
    model: Name,
    messages: str | Sequence[Mapping[str, str]],
    *,
    template: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    **decoding: Any,
) -> dict[str, Any]:
    """Reply to a text or to a conversation. `messages` in the result has the reply at its end.

    `decoding` is as for `generate`.
    """
    turns = _turns(messages)
    text = open_chat(
        model, template=template, device=device, trust_remote_code=trust_remote_code, **decoding
    )(turns)
    return {"text": text, "messages": [*turns, {"role": "assistant", "content": text}]}
