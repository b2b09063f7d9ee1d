"""Decoding and preprocessing images and audio, checked against `transformers`."""

import io

import numpy as np
import pytest
import soundfile
import transformers
from PIL import Image

from pretrainer.core.errors import BadRecord
from pretrainer.media import audio, images
from pretrainer.media.config import AudioFeatureConfig, ImageProcessorConfig, Patches
from pretrainer.media.preprocessor_config import (
    read_settings,
    write_audio_settings,
    write_image_settings,
)

from pictures import encoded, picture, recording
from support import shared

RNG = np.random.default_rng(0)
UPRIGHT = picture(0, RNG, (40, 24))[0]
PATCHES = Patches(size=(16, 16), patch_size=4)


def decode_rgb(data):
    return np.asarray(images.decode(data).convert("RGB")).astype(int)


def test_every_mode_and_orientation_gives_the_same_image():
    (exif := Image.Exif())[0x0112] = 6
    grey = np.asarray(UPRIGHT.convert("L"))
    hidden = np.dstack([UPRIGHT, np.where(grey > 200, 0, 255)]).astype(np.uint8)
    hidden[grey > 200, :3] = 0  # black, but fully transparent
    in_colour = [
        encoded(UPRIGHT.convert("CMYK"), "TIFF"),
        encoded(UPRIGHT.convert("CMYK"), "JPEG", quality=100),
        encoded(UPRIGHT.quantize(), "GIF"),
        encoded(UPRIGHT.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif),
        encoded(UPRIGHT, "WEBP", lossless=True),
    ]
    for data in in_colour:
        assert np.abs(decode_rgb(data) - UPRIGHT).mean() < 3
    assert (
        decode_rgb(encoded(Image.fromarray(hidden)))
        == np.where(grey[..., None] > 200, 255, UPRIGHT)
    ).all()
    for deep, file_format in (
        (grey.astype(np.uint16) * 257, "PNG"),
        (grey / np.float32(255), "TIFF"),
    ):
        assert (decode_rgb(encoded(Image.fromarray(deep), file_format))[..., 0] == grey).all()


def test_real_photographs_load_with_the_right_orientation_and_colours():
    decoded = {
        path.name: decode_rgb(path.read_bytes()) for path in shared("data/images/photos").iterdir()
    }
    assert len(decoded) == 40 and all(x.std() > 5 and 15 < x.mean() < 240 for x in decoded.values())
    assert decoded["portrait_6.jpg"].shape[0] > decoded["portrait_6.jpg"].shape[1]
    red, _, blue = decoded["coffee_cmyk.jpg"].mean((0, 1))
    assert red > 2 * blue  # brown, and not its negative


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "corrupt"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n", "corrupt"),
        (encoded(UPRIGHT)[:-300], "corrupt"),
        (encoded(UPRIGHT, "JPEG")[:-100], "corrupt"),
        (b"P5 9000 9000 255 ", "too large"),
        (b"P5 90000 90000 255 ", "too large"),
    ],
    ids=range(6),
)
def test_a_bad_image_is_refused(data, reason):
    with pytest.raises(BadRecord, match=reason):
        images.decode(data)


@pytest.mark.parametrize(
    "options", [{}, {"edge": 16, "resample": 3}, {"edge": 19}, {"stretch": 21}]
)
@pytest.mark.parametrize("size", [(40, 24), (9, 31)])
def test_resizing_matches_the_exported_processor(options, size):
    config, image = ImageProcessorConfig(patches=PATCHES, **options), picture(1, RNG, size)[0]
    settings = write_image_settings(config)
    assert read_settings(settings) == (config, None)
    processor_class = getattr(transformers, settings["image_processor_type"] + "Pil")
    expected = processor_class(**settings)(image, return_tensors="np")["pixel_values"][0].transpose(
        1, 2, 0
    )
    actual = (images.resize_and_center_crop(image, config) / 255 - config.mean) / config.std
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_random_crops_cover_the_requested_range_of_areas():
    ramps = np.dstack([*np.mgrid[:256, :256], np.zeros((256, 256))]).astype(np.uint8)
    config = ImageProcessorConfig(patches=Patches(size=64, patch_size=4))
    crops = (
        images.random_resized_crop(Image.fromarray(ramps), config, 0.3, RNG) for _ in range(300)
    )
    areas = [np.ptp(crop[..., 0]) / 252 * np.ptp(crop[..., 1]) / 252 for crop in crops]
    assert 0.29 < min(areas) < 0.33 and 0.9 < max(areas) <= 1.01


def encode_audio(samples, sample_rate, file_format="WAV"):
    soundfile.write(file := io.BytesIO(), samples, sample_rate, format=file_format)
    return file.getvalue()


def test_log_mel_features_match_speech2text():
    samples = recording(RNG)[0].astype(np.float32)
    extractor = transformers.Speech2TextFeatureExtractor(
        **write_audio_settings(AudioFeatureConfig())
    )
    expected = extractor(samples, sampling_rate=16000)["input_features"][0]
    np.testing.assert_allclose(
        audio.log_mel_features(samples, 16000, AudioFeatureConfig()), expected, atol=5e-3
    )


@pytest.mark.parametrize(
    ("sample_rate", "channels", "file_format"),
    [
        (8000, 1, "FLAC"),
        (44100, 2, "MP3"),
        (48000, 6, "WAV"),
        (22050, 2, "OGG"),
        (11025, 1, "AIFF"),
    ],
)
def test_a_tone_keeps_its_pitch_and_length_in_any_audio_format(sample_rate, channels, file_format):
    def features(sample_rate, channels, file_format):
        tone = 0.4 * np.sin(2 * np.pi * 1000 * np.arange(sample_rate) / sample_rate)
        last_only = np.outer(tone, np.arange(channels) == channels - 1)
        plain = AudioFeatureConfig(normalize_means=False, normalize_vars=False)
        return audio.log_mel_features(
            *audio.decode(encode_audio(last_only, sample_rate, file_format), 60), plain
        )

    actual, usual = features(sample_rate, channels, file_format), features(16000, 1, "WAV")
    assert len(actual) == len(usual) == 98 and actual.mean(0).argmax() == usual.mean(0).argmax()


def test_bad_audio_is_refused():
    second = RNG.uniform(-0.5, 0.5, 16000)
    for data, reason in (
        (b"not audio", "corrupt"),
        (encode_audio(second, 16000)[:9000], "cut short"),
        (encode_audio(second, 16000, "FLAC")[:9000], "corrupt"),
        (encode_audio(second[:100], 16000), "too short"),
        (encode_audio(second, 4000), "too long"),
        (audio.encode_wav(second * np.nan, 16000), "not numbers"),
    ):
        with pytest.raises(BadRecord, match=reason):
            audio.decode(data, 2)


def test_specaugment_hides_bands_within_their_bounds():
    values = RNG.standard_normal((200, 80)).astype(np.float32)
    hidden = [audio.spec_augment(values, [(1, 30), (1, 10)], RNG) != values for _ in range(300)]
    for axis, bound in ((1, 30), (0, 10)):
        assert {int(mask.all(axis).sum()) for mask in hidden} == set(range(bound))
