"""Text generation: greedy decoding, sampling and beam search."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.console import notice
from pretrainer.inference.config import GenerationOptions, defaults_of
from pretrainer.inference.constraints import Constraints
from pretrainer.inference.decode_state import DecodeState, Prompts, encode_sources
from pretrainer.inference.hf_generate import hf_generate
from pretrainer.inference.prompts import add_special_tokens, encode_with_masks
from pretrainer.tokenization.chat import stop_ids
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer


def next_token_distribution(logits: Tensor, options: GenerationOptions) -> Tensor:
    """Return the probabilities to sample from, after temperature, top-k, top-p and min-p."""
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


def _greedy_or_sampled(
    decoder: DecodeState,
    options: GenerationOptions,
    eos_ids: Sequence[int],
    generator: torch.Generator,
) -> list[list[int]]:
    rows: list[list[int]] = [[] for _ in decoder.logits]
    unfinished = set(range(len(rows)))
    constrained = Constraints(defaults_of(options), decoder.prompts, eos_ids, decoder.logits.device)
    for length in range(1, options.max_new_tokens + 1):
        logits = constrained(decoder.logits, rows)
        tokens = logits.argmax(-1)
        if options.do_sample:
            probs = next_token_distribution(logits, options).cpu()
            tokens = torch.multinomial(probs, 1, generator=generator)[:, 0].to(tokens.device)
        for row, token in enumerate(tokens.tolist()):
            if token in eos_ids:
                unfinished.discard(row)
            elif row in unfinished:
                rows[row].append(token)
        if not unfinished or length == options.max_new_tokens:
            break
        decoder.append(tokens)
    return rows


def _beam_search(
    decoder: DecodeState, options: GenerationOptions, eos_ids: Sequence[int]
) -> list[list[int]]:
    """Return each prompt's best hypothesis by length-normalised log-probability.

    The search for a prompt stops once it has `beams` finished hypotheses.
    """
    beams = options.beams
    device = decoder.logits.device
    rows, vocabulary = decoder.logits.shape
    scores = torch.tensor([-torch.inf if row % beams else 0.0 for row in range(rows)]).to(device)
    paths: list[list[int]] = [[] for _ in range(rows)]
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in range(rows // beams)]
    defaults = defaults_of(options)
    constrained = Constraints(defaults, decoder.prompts, eos_ids, decoder.logits.device)
    for length in range(1, options.max_new_tokens + 1):
        last = length == options.max_new_tokens
        divisor = length**defaults.length_penalty
        log_probs = constrained(decoder.logits.log_softmax(-1), paths)
        totals = (scores[:, None] + log_probs).view(len(finished), -1)
        best, indices = totals.topk((1 + max(1, len(eos_ids))) * beams)  # so `beams` are not EOS
        kept = []
        for prompt, hypotheses in enumerate(finished):
            searching = len(hypotheses) < beams
            alive = []
            ranked = zip(best[prompt].tolist(), indices[prompt].tolist(), strict=True)
            for rank, (score, index) in enumerate(ranked):
                parent, token = prompt * beams + index // vocabulary, index % vocabulary
                if token not in eos_ids:
                    alive.append((score, parent, token))
                if searching and rank < beams and (token in eos_ids or last):
                    ids = paths[parent] if token in eos_ids else [*paths[parent], token]
                    hypotheses.append((score / divisor, ids))
            kept += alive[:beams]
        if last or all(len(hypotheses) >= beams for hypotheses in finished):
            break
        paths = [[*paths[parent], token] for _, parent, token in kept]
        scores, parents, tokens = (torch.tensor(x, device=device) for x in zip(*kept, strict=True))
        decoder.append(tokens, parents)
    return [max(hypotheses)[1] for hypotheses in finished]


def _start_decoder(
    model: Any, tokenizer: Tokenizer, rows: Prompts, new_tokens: int, answers: bool
) -> DecodeState:
    allowed = range(tokenizer.size)  # the embedding matrix may have unused rows
    if model.arch.decoder_layers:
        openings = [tokenizer.decoder_start_ids] * len(rows)
        return DecodeState(model, openings, allowed, new_tokens, source=encode_sources(model, rows))
    return DecodeState(model, rows, allowed, new_tokens, answers)


def make_generator(options: GenerationOptions) -> torch.Generator:
    """Return a random generator with the user's seed, or else with a fresh one."""
    generator = torch.Generator()
    return generator.manual_seed(generator.seed() if options.seed is None else options.seed)


def generate_ids(
    decoder: DecodeState,
    options: GenerationOptions,
    eos_ids: Sequence[int],
    generator: torch.Generator,
) -> list[list[int]]:
    """Generate token ids for each prompt. `decoder` must hold each prompt once per beam."""
    if options.beams > 1:
        return _beam_search(decoder, options, eos_ids)
    return _greedy_or_sampled(decoder, options, eos_ids, generator)


def decode_answers(tokenizer: Tokenizer, generated: Prompts) -> list[str]:
    """Decode generated ids as texts of their own, without start and padding tokens."""
    skipped = {tokenizer.start_id, tokenizer.special_ids.get("pad")}
    return [tokenizer.decode([x for x in new if x not in skipped]).strip() for new in generated]


@torch.no_grad()
def generate_from_ids(
    model: Any, tokenizer: Tokenizer, prompts: Prompts, options: GenerationOptions, answers: bool
) -> list[str]:
    """Generate text for each prompt of token ids, up to the end of the document or the answer.

    `tokenizer` is the one for the output: the target tokenizer, if the model has one.
    """
    generator = make_generator(options)
    generated: list[list[int]] = []
    eos_ids = list(dict.fromkeys([*stop_ids(tokenizer), *defaults_of(options).eos_token_id]))
    with model.evaluating():
        for start in range(0, len(prompts), options.batch_size):
            batch = prompts[start : start + options.batch_size]
            if model.uses_hf_generate:
                generated += hf_generate(model, tokenizer, batch, options, eos_ids, generator)
                continue
            rows = [ids for ids in batch for _ in range(options.beams)]
            decoder = _start_decoder(model, tokenizer, rows, options.max_new_tokens, answers)
            generated += generate_ids(decoder, options, eos_ids, generator)
    if answers:
        return decode_answers(tokenizer, generated)
    # Decoded alone, a continuation would lose its first space under some tokenizers.
    pairs = zip(prompts, generated, strict=True)
    return [tokenizer.decode([*ids, *new])[len(tokenizer.decode(ids)) :] for ids, new in pairs]


def generate_from_texts(
    model: Any,
    processor: Processor,
    prompts: Sequence[str],
    options: GenerationOptions,
    answers: bool,
) -> list[str]:
    """Encode each prompt as the model expects it, and generate text for it."""
    tokenizer = processor.input_tokenizer
    arch = model.arch
    limit = arch.max_positions
    if arch.decoder_layers:
        rows = [encode_with_masks(tokenizer, prompt) for prompt in prompts]
        learned = "learned" in arch.positions.kinds
        rows = add_special_tokens(tokenizer.with_end_token(), rows, limit if learned else None)
    elif answers:
        rows = add_special_tokens(
            tokenizer.with_end_token(), [tokenizer.encode(prompt) for prompt in prompts], limit
        )
    else:
        rows = [tokenizer.encode_prompt(prompt) for prompt in prompts]
        if max(map(len, rows), default=0) > limit:
            notice(f"A prompt is longer than the model's context; it sees the last {limit} tokens.")
    return generate_from_ids(model, processor.output_tokenizer, rows, options, answers)
