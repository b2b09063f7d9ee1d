"""Decoding audio, computing log-mel features, and SpecAugment (Park et al., 2019)."""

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

MIN_SECONDS = 0.05  # enough for three frames
MAX_SAMPLES_PER_SECOND = 8 * 192_000  # summed over the channels
MP3_FRAME_SAMPLES = 1152
DURATION_TOLERANCE = 0.06  # seconds; manifests round their durations
BLOCK = 2**20  # samples processed at a time
STREAMED_SIZE = 0x7FFF0000  # a writer that cannot seek puts at least this size in the header
_SIZE_MISMATCH = re.compile(r"^\s*(?:data|SSND) *: (\d+) \(should be (\d+)\)", re.M)


def _is_truncated(data: bytes, file: soundfile.SoundFile, samples: int) -> bool:
    """Return whether an Ogg or MP3 file is truncated, given how many samples were decoded.

    An Ogg file's last page has an end-of-stream flag, and most MP3 files begin with their length.
    """
    if file.format == "OGG":
        page = data[data.rfind(b"OggS\0") :]
        sizes = page[27 : 27 + page[26]] if len(page) > 26 else b""
        return len(page) < 27 + len(sizes) + sum(sizes) or not page[5] & 4
    states_length = file.format == "MP3" and re.search(rb"\0{4}(Xing|Info)\0\0\0", data)
    return bool(states_length) and samples < file.frames - 2 * MP3_FRAME_SAMPLES


def extract_segment(
    source: bytes | Path, start: float, seconds: float | None, max_seconds: float
) -> bytes | None:
    """Cut `seconds` of audio from `start` on, and return it as a WAV file.

    Return None if the audio already has the segment's length, or if `decode` will reject it.
    """
    stream = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        with soundfile.SoundFile(stream) as file:
            duration = file.frames / file.samplerate
            if abs(duration - (seconds or duration - start)) < DURATION_TOLERANCE:
                return None
            if start >= duration or start + (seconds or 0) > duration + 1:
                problem = f"its segment from {start:g} s passes its end, at {duration:g} s"
                raise BadRecord("no such segment", f"{problem}. Correct it")
            if file.samplerate * file.channels > MAX_SAMPLES_PER_SECOND:
                return None
            file.seek(round(start * file.samplerate))
            count = round(min(seconds or duration, max_seconds + 1) * file.samplerate)
            return encode_wav(file.read(count, "float32", always_2d=True).mean(1), file.samplerate)
    except (soundfile.SoundFileError, ValueError):
        return None


def decode(data: bytes, max_seconds: float, version: int = 2) -> tuple[np.ndarray, int]:
    """Decode an audio file to mono samples in [-1, 1], and return them with the sampling rate.

    `version` is the data version. Version 1 does not detect truncated Ogg and MP3 files.
    """
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            sampling_rate = file.samplerate
            sizes = _SIZE_MISMATCH.search(file.extra_info)
            if sizes and int(sizes[2]) + 1 < int(sizes[1]) < STREAMED_SIZE:
                raise BadRecord("corrupt", "it is cut short. Replace it")
            if sampling_rate * file.channels > MAX_SAMPLES_PER_SECOND:
                problem = f"its channels have over {MAX_SAMPLES_PER_SECOND:,} samples a second"
                raise BadRecord("too large", f"{problem}. Resample it")
            # A header can claim any length, so read in blocks, and stop just past the limit.
            remaining = min(file.frames, int(max_seconds * sampling_rate) + 1)
            parts = [np.empty(0, np.float32)]
            while remaining and len(block := file.read(min(remaining, BLOCK), "float32", True)):
                parts.append(block.mean(1))
                remaining -= len(block)
            samples = np.concatenate(parts)
            read_to_end = len(samples) <= max_seconds * sampling_rate
            if version > 1 and read_to_end and _is_truncated(data, file, len(samples)):
                raise BadRecord("corrupt", "it is cut short. Replace it")
    except (soundfile.SoundFileError, ValueError) as error:
        reason = first_line(Exception(getattr(error, "error_string", error)))
        raise BadRecord("corrupt", f"it is no readable audio ({reason}). Replace it") from None
    if len(samples) > max_seconds * sampling_rate:
        problem = f"it is over {max_seconds:g} seconds long. Split it, raise data.max_seconds"
        raise BadRecord("too long", problem)
    if len(samples) < MIN_SECONDS * sampling_rate:
        raise BadRecord("too short", f"it is under {MIN_SECONDS} seconds long. Replace it")
    if not np.isfinite(samples).all():
        raise BadRecord("corrupt", "it has samples that are not numbers. Replace it")
    return samples, sampling_rate


def encode_wav(samples: Sequence[float] | np.ndarray, sampling_rate: int) -> bytes:
    """Encode samples as a float WAV file. Return b"" if the samples or the rate are invalid."""
    try:
        values = np.asarray(samples, np.float32)
        file = io.BytesIO()
        soundfile.write(file, values, sampling_rate, "FLOAT", format="WAV")
    except (soundfile.SoundFileError, ValueError, TypeError, OverflowError):
        return b""
    return file.getvalue()


def log_mel_features(
    samples: np.ndarray, sampling_rate: int, config: AudioFeatureConfig
) -> np.ndarray:
    """Compute Kaldi's log-mel features, (frames, bins), from 25 ms windows every 10 ms."""
    if sampling_rate != config.sampling_rate:
        samples = soxr.resample(samples, sampling_rate, config.sampling_rate)
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.samp_freq = config.sampling_rate
    options.frame_opts.dither = 0
    options.mel_opts.num_bins = config.bins
    fbank = kaldi_native_fbank.OnlineFbank(options)
    for start in range(0, len(samples), BLOCK):
        block = samples[start : start + BLOCK] * 2**15
        fbank.accept_waveform(config.sampling_rate, block.tolist())
    fbank.input_finished()
    features = np.stack([fbank.get_frame(number) for number in range(fbank.num_frames_ready)])
    features = features.astype(np.float64)
    if config.normalize_means:
        features -= features.mean(0)
    if config.normalize_vars:
        features /= np.sqrt(np.maximum(features.var(0), 1e-10))
    return features.astype(np.float32)


def spec_augment(
    features: np.ndarray, bands: Sequence[tuple[int, int]], rng: np.random.Generator
) -> np.ndarray:
    """Apply SpecAugment: return a copy with random time and frequency bands set to the mean.

    `bands` holds (number of bands, exclusive maximum width), first for time and then for frequency.
    """
    fill = features.mean(dtype=np.float32)
    features = features.astype(np.float32)
    for view, (count, max_width) in zip((features, features.T), bands, strict=True):
        for width in rng.integers(max(1, min(max_width, len(view))), size=count):
            start = rng.integers(len(view) - width + 1)
            view[start : start + width] = fill
    return features


def draw_spectrogram(features: np.ndarray) -> np.ndarray:
    """Draw log-mel features in grey: time runs right, pitch runs up, and louder is darker."""
    shades = (features.astype(np.float32) - features.mean()) / max(float(features.std()), 1e-5)
    return (128 - 50 * shades.T[::-1, :, None]).clip(0, 255).astype(np.uint8)
