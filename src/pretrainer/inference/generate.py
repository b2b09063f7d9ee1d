"""Greedy, sampled and beam-searched continuations and answers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.console import notice
from pretrainer.inference.config import Decoding, defaults_of
from pretrainer.inference.constraints import Constraints
from pretrainer.inference.decode_state import Decoder, Prompts, encoded
from pretrainer.inference.hf_generate import by_foreign_class
from pretrainer.inference.prompts import framed, with_blanks
from pretrainer.tokenization.chat import stop_ids
from pretrainer.tokenization.tokenizer import Tokenizer


def next_token_distribution(logits: Tensor, options: Decoding) -> Tensor:
    """Apply the temperature, then top-k, then top-p, then the model's min-p."""
    logits = (logits - logits.amax(-1, keepdim=True)) / max(options.temperature or 1.0, 1e-30)
    if options.top_k and options.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(options.top_k).values[:, -1:], -torch.inf)
    if options.top_p and options.top_p < 1:
        ranked, order = logits.softmax(-1).sort(descending=True)
        beyond = ranked.cumsum(-1) - ranked >= options.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    if min_p := defaults_of(options).min_p:
        logits = logits.masked_fill(logits.exp() < min_p, -torch.inf)  # the largest logit is 0
    return logits.softmax(-1)


def _one_path(
    decoder: Decoder, options: Decoding, ends: Sequence[int], generator: torch.Generator
) -> list[list[int]]:
    rows: list[list[int]] = [[] for _ in decoder.logits]
    unfinished = set(range(len(rows)))
    constrained = Constraints(defaults_of(options), decoder.prompts, ends, decoder.logits.device)
    for length in range(1, options.max_new_tokens + 1):
        logits = constrained(decoder.logits, rows)
        tokens = logits.argmax(-1)
        if options.samples:
            chances = next_token_distribution(logits, options).cpu()
            tokens = torch.multinomial(chances, 1, generator=generator)[:, 0].to(tokens.device)
        for row, token in enumerate(tokens.tolist()):
            if token in ends:
                unfinished.discard(row)
            elif row in unfinished:
                rows[row].append(token)
        if not unfinished or length == options.max_new_tokens:
            break
        decoder.append(tokens)
    return rows


def _beam_search(decoder: Decoder, options: Decoding, ends: Sequence[int]) -> list[list[int]]:
    """Return the ending with the best mean log-probability, once `beams` endings are known."""
    beams, device = options.beams, decoder.logits.device
    rows, vocabulary = decoder.logits.shape
    scores = torch.tensor([-torch.inf if row % beams else 0.0 for row in range(rows)]).to(device)
    paths: list[list[int]] = [[] for _ in range(rows)]
    endings: list[list[tuple[float, list[int]]]] = [[] for _ in range(rows // beams)]
    defaults = defaults_of(options)
    constrained = Constraints(defaults, decoder.prompts, ends, decoder.logits.device)
    for length in range(1, options.max_new_tokens + 1):
        last, divisor = length == options.max_new_tokens, length**defaults.length_penalty
        log_probs = constrained(decoder.logits.log_softmax(-1), paths)
        totals = (scores[:, None] + log_probs).view(len(endings), -1)
        best, places = totals.topk((1 + max(1, len(ends))) * beams)  # enough of them go on
        kept = []
        for prompt, found in enumerate(endings):
            searching, alive = len(found) < beams, []
            ranked = zip(best[prompt].tolist(), places[prompt].tolist(), strict=True)
            for rank, (score, place) in enumerate(ranked):
                parent, token = prompt * beams + place // vocabulary, place % vocabulary
                if token not in ends:
                    alive.append((score, parent, token))
                if searching and rank < beams and (token in ends or last):
                    found.append((score / divisor, paths[parent] + [token] * (token not in ends)))
            kept += alive[:beams]
        if last or all(len(found) >= beams for found in endings):
            break
        paths = [[*paths[parent], token] for _, parent, token in kept]
        scores, parents, tokens = (torch.tensor(x, device=device) for x in zip(*kept, strict=True))
        decoder.append(tokens, parents)
    return [max(found)[1] for found in endings]


def _open(
    model: Any, tokenizer: Tokenizer, rows: Prompts, new_tokens: int, answers: bool
) -> Decoder:
    side, allowed = tokenizer.target, range(tokenizer.target.size)  # further rows are no text
    if model.arch.decoder_layers:
        openings = [side.decoder_opening] * len(rows)
        return Decoder(model, openings, allowed, new_tokens, source=encoded(model, rows))
    return Decoder(model, rows, allowed, new_tokens, answers)


def seeded(options: Decoding) -> torch.Generator:
    generator = torch.Generator()
    return generator.manual_seed(generator.seed() if options.seed is None else options.seed)


def write(
    decoder: Decoder, options: Decoding, ends: Sequence[int], generator: torch.Generator
) -> list[list[int]]:
    """The decoder must have each prompt once for each beam."""
    if options.beams > 1:
        return _beam_search(decoder, options, ends)
    return _one_path(decoder, options, ends, generator)


def as_answers(tokenizer: Tokenizer, written: Prompts) -> list[str]:
    silent = {tokenizer.start_id, tokenizer.special.get("pad")}
    return [tokenizer.decode([x for x in new if x not in silent]).strip() for new in written]


@torch.no_grad()
def continue_rows(
    model: Any, tokenizer: Tokenizer, prompts: Prompts, options: Decoding, answers: bool
) -> list[str]:
    """Return what follows each row of tokens, up to the end of the document or of the answer."""
    generator, side = seeded(options), tokenizer.target
    written: list[list[int]] = []
    ends = list(dict.fromkeys([*stop_ids(side), *defaults_of(options).eos_token_id]))
    with model.evaluating():
        for start in range(0, len(prompts), options.batch_size):
            batch = prompts[start : start + options.batch_size]
            if model.arch.hf_model:
                written += by_foreign_class(model, tokenizer, batch, options, ends, generator)
                continue
            rows = [ids for ids in batch for _ in range(options.beams)]
            decoder = _open(model, tokenizer, rows, options.max_new_tokens, answers)
            written += write(decoder, options, ends, generator)
    if answers:
        return as_answers(side, written)
    # Decoded alone, a continuation would lose its first space under some tokenizers.
    pairs = zip(prompts, written, strict=True)
    return [side.decode([*ids, *new])[len(side.decode(ids)) :] for ids, new in pairs]


def continue_texts(
    model: Any, tokenizer: Tokenizer, prompts: Sequence[str], options: Decoding, answers: bool
) -> list[str]:
    arch, limit = model.arch, model.arch.max_positions
    if arch.decoder_layers:
        rows = [with_blanks(tokenizer, prompt) for prompt in prompts]
        rows = framed(
            tokenizer.framed(), rows, limit if "learned" in arch.positions.kinds else None
        )
    elif answers:
        rows = framed(tokenizer.framed(), [tokenizer.encode(prompt) for prompt in prompts], limit)
    else:
        rows = [tokenizer.encode_prompt(prompt) for prompt in prompts]
        if max(map(len, rows), default=0) > limit:
            notice(f"A prompt is longer than the model's context; it sees the last {limit} tokens.")
    return continue_rows(model, tokenizer, rows, options, answers)
