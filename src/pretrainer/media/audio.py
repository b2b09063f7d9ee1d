"""Decoding audio, its log-mel frames, and SpecAugment (Park et al., 2019)."""

import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pretrainer.core.errors import BadRecord, first_line, missing_extra
from pretrainer.media.config import AudioFeatureConfig

try:
    import kaldi_native_fbank
    import soundfile
    import soxr
except ImportError:
    raise missing_extra("Reading audio", "audio") from None

SHORTEST = 0.05  # seconds, which give three frames
MAX_SAMPLES = 8 * 192_000  # in a second, over all channels
MP3_FRAME = 1152  # samples
SAME_LENGTH = 0.06  # seconds, by which a stated duration may be rounded
BLOCK = 2**20  # samples
STREAMED = 0x7FFF0000  # a writer that cannot seek claims at least so many bytes
_CUT_SHORT = re.compile(r"^\s*(?:data|SSND) *: (\d+) \(should be (\d+)\)", re.M)


def _is_cut_short(data: bytes, file: soundfile.SoundFile, samples: int) -> bool:
    """An Ogg's last page says that it is the last. Most MP3s begin with their length."""
    if file.format == "OGG":
        page = data[data.rfind(b"OggS\0") :]
        sizes = page[27 : 27 + page[26]] if len(page) > 26 else b""
        return len(page) < 27 + len(sizes) + sum(sizes) or not page[5] & 4
    states_length = file.format == "MP3" and re.search(rb"\0{4}(Xing|Info)\0\0\0", data)
    return bool(states_length) and samples < file.frames - 2 * MP3_FRAME


def segment(source: bytes | Path, start: float, seconds: float | None, most: float) -> bytes | None:
    """Return a part of a recording as WAV, or None if the recording is that part already."""
    try:
        with soundfile.SoundFile(
            io.BytesIO(source) if isinstance(source, bytes) else source
        ) as file:
            rate, length = file.samplerate, file.frames / file.samplerate
            if abs(length - (seconds or length - start)) < SAME_LENGTH:
                return None
            if start >= length or start + (seconds or 0) > length + 1:
                problem = (
                    f"its segment from {start:g} s passes its end, at {length:g} s. Correct it"
                )
                raise BadRecord("no such segment", problem)
            if rate * file.channels > MAX_SAMPLES:
                return None  # which `decode` then refuses
            file.seek(round(start * rate))
            count = round(min(seconds or length, most + 1) * rate)
            return wav(file.read(count, "float32", True).mean(1), rate)
    except (soundfile.SoundFileError, ValueError):
        return None  # `decode` says what is wrong


def decode(data: bytes, most_seconds: float, version: int = 2) -> tuple[np.ndarray, int]:
    """Return the mean of the channels, from -1 to 1, and its samples per second."""
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            rate, sizes = file.samplerate, _CUT_SHORT.search(file.extra_info)
            if sizes and int(sizes[2]) + 1 < int(sizes[1]) < STREAMED:
                raise BadRecord("corrupt", "it is cut short. Replace it")
            if rate * file.channels > MAX_SAMPLES:
                problem = f"its channels have over {MAX_SAMPLES:,} samples a second. Resample it"
                raise BadRecord("too large", problem)
            # A header may claim any length, so go by what is there, and by no more than is allowed.
            left, parts = min(file.frames, int(most_seconds * rate) + 1), [np.empty(0, np.float32)]
            while left and len(block := file.read(min(left, BLOCK), "float32", True)):
                parts.append(block.mean(1))
                left -= len(block)
            samples = np.concatenate(parts)
            whole = len(samples) <= most_seconds * rate
            if version > 1 and whole and _is_cut_short(data, file, len(samples)):
                raise BadRecord("corrupt", "it is cut short. Replace it")
    except (soundfile.SoundFileError, ValueError) as error:
        reason = first_line(Exception(getattr(error, "error_string", error)))
        raise BadRecord("corrupt", f"it is no readable audio ({reason}). Replace it") from None
    if len(samples) > most_seconds * rate:
        problem = f"it is over {most_seconds:g} seconds long. Split it, raise data.max_seconds"
        raise BadRecord("too long", problem)
    if len(samples) < SHORTEST * rate:
        raise BadRecord("too short", f"it is under {SHORTEST} seconds long. Replace it")
    if not np.isfinite(samples).all():
        raise BadRecord("corrupt", "it has samples that are not numbers. Replace it")
    return samples, rate


def wav(samples: Sequence[float] | np.ndarray, rate: int) -> bytes:
    """Return nothing if these are no samples, or that is no rate."""
    try:
        values = np.asarray(samples, np.float32)
        soundfile.write(file := io.BytesIO(), values, rate, "FLOAT", format="WAV")
    except (soundfile.SoundFileError, ValueError, TypeError, OverflowError):
        return b""
    return file.getvalue()


def frames(samples: np.ndarray, rate: int, sounds: AudioFeatureConfig) -> np.ndarray:
    """Return (frames, bins): windows of 25 ms, 10 ms apart."""
    if rate != sounds.sampling_rate:
        samples = soxr.resample(samples, rate, sounds.sampling_rate)
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.samp_freq, options.frame_opts.dither = sounds.sampling_rate, 0
    options.mel_opts.num_bins = sounds.bins
    bank = kaldi_native_fbank.OnlineFbank(options)
    for start in range(0, len(samples), BLOCK):
        block = samples[start : start + BLOCK] * 2**15
        bank.accept_waveform(sounds.sampling_rate, block.tolist())
    bank.input_finished()
    values = np.stack([bank.get_frame(number) for number in range(bank.num_frames_ready)])
    values = values.astype(np.float64)
    if sounds.normalize_means:
        values -= values.mean(0)
    if sounds.normalize_vars:
        values /= np.sqrt(np.maximum(values.var(0), 1e-10))
    return values.astype(np.float32)


def with_bands_hidden(
    values: np.ndarray, bands: Sequence[tuple[int, int]], rng: np.random.Generator
) -> np.ndarray:
    """`bands` has, for time and then for frequency, their number and a bound on their width."""
    values, fill = values.astype(np.float32), values.mean(dtype=np.float32)
    for view, (count, bound) in zip((values, values.T), bands, strict=True):
        for width in rng.integers(max(1, min(bound, len(view))), size=count):
            start = rng.integers(len(view) - width + 1)
            view[start : start + width] = fill
    return values


def spectrogram(values: np.ndarray) -> np.ndarray:
    """Return grey pixels, with time to the right, high tones at the top and loud ones dark."""
    shades = (values.astype(np.float32) - values.mean()) / max(float(values.std()), 1e-5)
    return (128 - 50 * shades.T[::-1, :, None]).clip(0, 255).astype(np.uint8)
