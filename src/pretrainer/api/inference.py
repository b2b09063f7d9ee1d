"""Generating text, chatting, filling masks and computing embeddings with a trained model."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pretrainer.api import Name
from pretrainer.api.multimodal import Files, draw_or_caption, load_for_inference, locate_media
from pretrainer.api.objects import Model, takes_objects
from pretrainer.core.errors import BadRecord, UserError
from pretrainer.core.files import require_new_file

if TYPE_CHECKING:
    from pretrainer.model_io.load.pretrained import PretrainedSource

Messages = list[dict[str, str]]
COMMAND_FOR_HEAD = {"lm": "generate", "mlm": "fill-mask"}
MAX_REPLY_TOKENS = 512  # the default max_new_tokens of `chat`


def check_texts(given: str | Sequence[str]) -> list[str]:
    """Return one or more texts as a list, rejecting other values and badly decoded text."""
    from pretrainer.core.objects import has_columns
    from pretrainer.data.io.text_stream import find_damage

    # Iterating over a DataFrame or a mapping would give the names of its columns.
    if has_columns(given) or isinstance(given, Mapping):
        raise UserError(
            f"Expected texts, not a {type(given).__name__}. Pass one column, as in data['text']."
        )
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise UserError(f"Text {number} is {text!r:.60}, not a string. Correct or remove it.")
    if not texts or any(map(find_damage, texts)):
        raise UserError("Give at least one text, in your terminal's encoding.")
    return texts


def _find_text_model(name: Name, head: str, trust_remote_code: bool) -> "PretrainedSource":
    """Locate a model, and check that it takes text and has the output head `head`."""
    from pretrainer.model_io.load.pretrained import find_model

    source = find_model(os.fspath(name), True, trust_remote_code)
    command = COMMAND_FOR_HEAD[head]
    if source.arch.modality != "text":
        raise UserError(
            f"{source.name} reads {source.arch.modality}, and `{command}` gives text. "
            "Use another model, or `pretrainer predict` or `embed`."
        )
    heads = source.arch.head.kinds
    if head not in heads:
        usable = (COMMAND_FOR_HEAD[other] for other in heads if other in COMMAND_FOR_HEAD)
        raise UserError(
            f"{source.name} has no {head} head, which `{command}` needs. "
            f"Use another model, or `pretrainer {next(usable, 'embed')}`."
        )
    return source


def _texts_or_images(texts: str | Sequence[str], images: Files | None) -> list[str]:
    if images and texts:
        raise UserError("Give either texts or --images.")
    return [] if images else check_texts(texts)


@takes_objects()
def generate(
    model: Model,
    prompts: str | Sequence[str] = (),
    *,
    images: Files | None = None,
    out: Name | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    **decoding: Any,
) -> dict[str, Any]:
    """Generate text for each prompt, or with a `dalle` model generate or caption images.

    A decoder-only model continues the prompt. An encoder-decoder or prefix model answers it.

    Args:
        model: A run folder, a checkpoint, a model folder or a Hub name.
        prompts: One prompt or several.
        images: Images for a `dalle` model to caption, instead of prompts: files, folders or tables.
        out: The folder for generated images. The default is the current folder.
        **decoding: `max_new_tokens` (100), `temperature`, `top_k`, `top_p`, `beams` (1), `seed` and
            `batch_size` (16). Decoding is greedy unless a sampling option or `beams` is given.

    Returns:
        A dict with `texts` (the results, without their prompts), `text` (the first result) and
            `continues` (false if the results are answers). For generated images, these hold file
            paths, which are also in `images`.
    """
    from pretrainer.inference.config import GenerationOptions, with_defaults

    options = GenerationOptions.parse(decoding)
    texts = _texts_or_images(prompts, images)
    source = _find_text_model(model, "lm", trust_remote_code)
    if source.require_processor().image_tokenizer:
        return draw_or_caption(source, texts, images, out, options, device)
    if images or out:
        raise UserError(f"{source.name} knows no images. Remove --images and --out.")
    module, processor = load_for_inference(source, device)
    from pretrainer.inference.generate import generate_from_texts
    from pretrainer.inference.prompts import is_answering_model

    is_answer = is_answering_model(source.arch, source.training)
    options = with_defaults(options, source.generation_defaults)
    texts = generate_from_texts(module, processor, texts, options, is_answer)
    return {"text": texts[0], "texts": texts, "continues": not is_answer}


@takes_objects()
def fill_mask(
    model: Model,
    texts: str | Sequence[str],
    *,
    top_k: int = 5,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Predict the token at each `[MASK]` in one or more texts, with a masked language model.

    `model` is a run folder, a checkpoint, a model folder or a Hub name.

    Returns a dict with `texts` (with the masks filled in), `text` (the first of them) and `masks`.
    `masks[i][j]` lists the `top_k` candidates for mask j of text i, each with `token`, `id` and
    `score`.
    """
    from pretrainer.inference.config import FillMaskOptions

    options = FillMaskOptions.parse({"top_k": top_k})
    texts = check_texts(texts)
    module, processor = load_for_inference(
        _find_text_model(model, "mlm", trust_remote_code), device
    )
    tokenizer = processor.require_text(["mask"], "mlm")
    from pretrainer.inference.text_encoder import fill_masks

    return fill_masks(module, tokenizer, texts, options.top_k)


@takes_objects()
def embed(
    model: Model,
    texts: str | Sequence[str] = (),
    *,
    images: Files | None = None,
    prompt_name: str | None = None,
    prompt: str | None = None,
    pooling: str = "auto",
    normalize: bool = False,
    whiten: int | None = None,
    out: Name | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Compute an embedding for each text or image by pooling the encoder's last hidden states.

    CLIP's embeddings are also projected, so that texts and images can be compared.

    Args:
        model: A run folder, a checkpoint, a model folder or a Hub name.
        texts: One text or several.
        images: Images to embed instead of texts: files, folders or tables.
        prompt_name: Which of the model's prompts to put before each text, such as "query" or
            "document". The default is the model's `default_prompt_name`, if it has one.
        prompt: A prefix to put before each text, instead of one of the model's prompts.
        pooling: "mean", "first", "last" or "max". "auto" is the model's own pooling, or the mean.
        normalize: Scale each embedding to unit length.
        whiten: Reduce the embeddings to this many dimensions by PCA whitening, fitted on this
            call's inputs, and then normalize them.
        out: A new .npy file to write the embeddings to.

    Returns:
        A dict with `count`, `width` (the embedding size), and either `embeddings` (a list of lists)
            or, with `out`, `path`. For images, `sources` names each one.
    """
    from pretrainer.inference.config import EmbedOptions
    from pretrainer.inference.embedding_settings import chosen_prompt, embedding_settings
    from pretrainer.model_io.load.pretrained import find_model

    given = {"pooling": pooling, "normalize": normalize, "whiten": whiten}
    options = EmbedOptions.parse(given | {"prompt_name": prompt_name, "prompt": prompt})
    texts = _texts_or_images(texts, images)
    if images and (prompt or prompt_name):
        raise UserError("A prompt goes before a text. Remove it to embed --images.")
    path = None if out is None else require_new_file(out, "--out", ".npy")
    source = find_model(os.fspath(model), True, trust_remote_code)
    modality = "images" if images else "text"
    settings = embedding_settings(source, options)
    (prefix,) = check_texts(chosen_prompt(settings, options, source.name))
    if source.arch.modality not in (modality, "text beside images"):
        raise UserError(
            f"{source.name} reads {source.arch.modality}, not {modality} alone. Use another model."
        )
    corpora = locate_media(images, source, "--images") if images else []
    module, processor = load_for_inference(source, device)
    from pretrainer.core.npy import save_vectors
    from pretrainer.inference.text_encoder import embed_texts, whiten_vectors
    from pretrainer.inference.vision import embed_images

    result: dict[str, Any] = {}
    if corpora:
        result["sources"], vectors = embed_images(module, processor, corpora, options)
    else:
        vectors = embed_texts(module, processor.input_tokenizer, texts, settings, prefix)
    if options.whiten:
        vectors = whiten_vectors(vectors, options.whiten)
    result |= {"count": len(vectors), "width": vectors.shape[1]}
    if path is None:
        return result | {"embeddings": vectors.tolist()}
    save_vectors(vectors, path)
    return result | {"path": str(path)}


def _check_messages(messages: str | Sequence[Mapping[str, str]]) -> Messages:
    """Convert a text or a conversation to messages that end with a user's or a tool's turn."""
    from pretrainer.data.readers.chat_turns import parse_message
    from pretrainer.tokenization.chat import SCORED

    try:
        given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        turns = [parse_message(turn, frozenset()) for turn in given]
    except BadRecord as fault:
        raise UserError(f"messages: {fault.problem}.") from None
    if not turns or turns[-1]["role"] not in ("user", "tool"):
        raise UserError("messages: there is nothing to reply to. End them with a user's turn.")
    return [{key: value for key, value in turn.items() if key != SCORED} for turn in turns]


def open_chat(
    model: Name,
    *,
    template: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    **decoding: Any,
) -> Callable[[Messages], str]:
    """Load a model once, and return a function that maps a conversation to the model's reply."""
    from pretrainer.inference.chat import ChatModel
    from pretrainer.inference.config import GenerationOptions, with_defaults
    from pretrainer.model_io.load.pretrained import find_model

    options = GenerationOptions.parse({"max_new_tokens": MAX_REPLY_TOKENS} | decoding)
    source = find_model(os.fspath(model), True, trust_remote_code)
    partner = ChatModel(source, template, device)
    options = with_defaults(options, source.generation_defaults)
    return lambda messages: partner.reply(_check_messages(messages), options)


@takes_objects()
def chat(
    model: Model,
    messages: str | Sequence[Mapping[str, str]],
    *,
    template: str = "auto",
    device: str = "auto",
    trust_remote_code: bool = False,
    **decoding: Any,
) -> dict[str, Any]:
    """Generate the assistant's reply to a message or a conversation, using a chat template.

    Args:
        model: A run folder, a checkpoint, a model folder or a Hub name.
        messages: The user's message, or a list of dicts with `role` and `content`.
        template: "vicuna", "llama2", "llama3", "chatml" or a Jinja file. "auto" is the model's own.
        **decoding: The decoding options of `generate`. `max_new_tokens` is 512 by default.

    Returns:
        A dict with `text` (the reply) and `messages` (the conversation, ending with the reply).
    """
    turns = _check_messages(messages)
    reply = open_chat(
        model, template=template, device=device, trust_remote_code=trust_remote_code, **decoding
    )
    text = reply(turns)
    return {"text": text, "messages": [*turns, {"role": "assistant", "content": text}]}
