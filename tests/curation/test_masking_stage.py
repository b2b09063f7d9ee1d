import base64
import datetime
import inspect
import random
import statistics
from collections import Counter

import pytest

from pretrainer.curation.document import Document
from pretrainer.curation.filters.content_config import ContentKeys
from pretrainer.curation.filters.content_stages import build_masking
from pretrainer.curation.filters.masking.stage import mask_text

EMAIL, PHONE = "email@example.com", "+1 202-555-0100"
RANDOM = "a1B2c3D4e5F6g7H8i9J0" * 4
BEGIN, END = (f"-----{word} RSA PRIVATE" + " KEY-----" for word in ("BEGIN", "END"))
KEY_LINES = base64.encodebytes(random.Random(0).randbytes(176)).decode().split()

VALUES = [
    ("jane.o'neil+news@mail.acme.co.uk", "email", EMAIL),
    ("jürgen@müller-bau.de", "email", EMAIL),
    ("jane@example.org", "email", EMAIL),
    ("anna@lens.photography", "email", EMAIL),
    ("info [at] acme.de", "email", EMAIL),
    ("ｗａｎｇ＠１６３．ｃｏｍ", "email", EMAIL),
    ("93.184.216.34", "ip_address", "192.0.2.1"),
    ("2a00:1450:4001:81b::200e", "ip_address", "2001:db8::1"),
    ("2607:f8b0:4005:0805:0000:0000:0000:200e", "ip_address", "2001:db8::1"),
    ("+44 20 7946 0958", "phone", PHONE),
    ("+49 (0)30 / 901820", "phone", PHONE),
    ("+8613812345678", "phone", PHONE),
    ("(415) 555-0132", "phone", PHONE),
    ("415\u2011555\u20110132", "phone", PHONE),
    ("0912-345-678", "phone", PHONE),
    ("(02)2345-6789", "phone", PHONE),
    ("138 1234 5678", "phone", PHONE),
    ("4111 1111 1111 1111", "card", "0000 0000 0000 0000"),
    ("5555555555554444", "card", "0" * 16),
    ("3782-822463-10005", "card", "0000-000000-00000"),
    ("GB82 WEST 1234 5698 7654 32", "iban", "GB00 0000 0000 0000 0000 00"),
    ("DE89370400440532013000", "iban", "DE" + "0" * 20),
    ("11010519491231002X", "national_id", "0" * 18),
    ("A123456789", "national_id", "0" * 10),
    ("536-90-4399", "national_id", "000-00-0000"),
    ("390.533.447-05", "national_id", "000.000.000-00"),
    ("AK" + "IA" + RANDOM[:16].upper(), "api_token", "REDACTED"),
    ("gh" + "p_" + RANDOM[:36], "api_token", "REDACTED"),
    ("h" + "f_" + RANDOM[:34], "api_token", "REDACTED"),
    ("sk" + "-proj-" + RANDOM, "api_token", "REDACTED"),
    ("xo" + "xb-1234567890-" + RANDOM[:24], "api_token", "REDACTED"),
    (f"ey{'J' + RANDOM[:20]}.ey{'J' + RANDOM}.{RANDOM[:43]}", "api_token", "REDACTED"),
]


@pytest.mark.parametrize(("value", "kind", "stand_in"), VALUES, ids=range(len(VALUES)))
def test_a_value_is_masked_in_any_surroundings(value, kind, stand_in):
    for frame in ("{}", "Use {}.", "It is {}, or not", "請使用{}謝謝", '{{"a": "{}"}}', "a\n{}\nb"):
        counts = Counter()
        masked = mask_text(frame.format(value), counts)
        assert masked == frame.format(stand_in)
        assert mask_text(masked, counts) == masked
        assert counts == {kind: 1}


@pytest.mark.parametrize(
    ("frame", "value", "stand_in"),
    [
        ("The server at {} answers", "8.8.8.8", "192.0.2.1"),
        ("http://{}:8080/a", "5.9.10.11", "192.0.2.1"),
        ("https://ipinfo.example/{}", "93.184.216.34", "192.0.2.1"),
        ("Tel.: {}, Berlin", "030 / 90 18 20", PHONE),
        ("Call {} 2024 times", "+1 415 555 0132", PHONE),
        ("Call {} now", "(+44) 20 7946 0958", PHONE),
        ("请联系王先生{}或发邮件", "13812345678", PHONE),
        ("{} 123 12/27", "4111 1111 1111 1111", "0000 0000 0000 0000"),
        ("Ann,{},12/27", "4012888888881881", "0" * 16),
        ("IBAN {} BIC GKCCBEBB", "BE68 5390 0754 7034", "BE00 0000 0000 0000"),
        ("iban {} bitte", "de89 3704 0044 0532 0130 00", "de00 0000 0000 0000 0000 00"),
        ("_Ask {}_", "ann@acme.io", EMAIL),
        ("{}Phone", "ann@acme.com", EMAIL),
        ("https://a.org/?to={}&b=1", "ann%40acme.com", EMAIL),
        ('"To:\\n{}"', "ann@acme.com", EMAIL),
        ("postgres://admin:{}@db.acme.com:5432/a", "p@ss/w0rd", "REDACTED"),
        ("redis://:{}@localhost", "hunter2", "REDACTED"),
        ("https://a.org/?user=a&password={}&b=1", "hunter2", "REDACTED"),
        ("https://a.org/f?v=1&X-Amz-Signature={}&b=1", RANDOM, "REDACTED"),
        ("aws_secret_access_key = {}", RANDOM[:20] + "/" + RANDOM[:19], "REDACTED"),
        ("API_KEY={}", RANDOM[:32], "REDACTED"),
        ("Authorization: Bearer {}", RANDOM[:32], "REDACTED"),
        (BEGIN + "\n{}\n" + END, "\n".join(KEY_LINES), "REDACTED"),
        (f'"{BEGIN}\\n{{}}\\n{END}\\n"', "\\n".join(KEY_LINES), "REDACTED"),
        (BEGIN + "\n{}\nThe rest is cut off.", "\n".join(KEY_LINES[:2]), "REDACTED"),
        (
            BEGIN + "\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,0A1B\n\n{}\n" + END,
            "\n".join(KEY_LINES),
            "REDACTED",
        ),
    ],
    ids=lambda value: value[:12],
)
def test_the_context_shows_where_a_value_ends(frame, value, stand_in):
    assert mask_text(frame.format(value), Counter()) == frame.format(stand_in)


@pytest.mark.parametrize(
    "text",
    [
        "version 1.2.3.4, v10.20.130.40, Chrome/120.0.60.109, opencv==4.50.5.64, 1.3.6.1.4.1",
        "4.2.1.3 Results\nSee 2.1.4.1. 版本號為11.40.2.7",
        "10.0.0.1 192.168.1.20 127.0.0.1 255.255.255.0 224.0.0.251 ::1 fe80::1 300.1.2.3",
        "2024-01-15 12:30:45, 15.01.2024, 1990-2005, 2020:12:30, 1700000000, +0100",
        "ISBN 978-3-16-148410-0, ISBN 0-306-40615-2, 9780306406157, doi:10.1000/182",
        "da39a3ee5e6b4b0d3255bfef95601890afd80709 123e4567-e89b-12d3-a456-426614174000",
        "@app.route('/')\nx@w.T + a@self.weight + inputs@layer.weight\nx[2000::2], std::vector",
        "git@github.com:a/b.git ssh://deploy@host.org/a logo@2x.png react@18.2.0 me@a.org:/tmp",
        "4111 1111 1111 1112, 0.4111111111111111, x = 4111111111111111, A123456788",
        "GB83 WEST 1234 5698 7654 32, 110105194912310021, 000-12-3456",
        "+1 000 000 000, +33.123456789, n + 4915112345678, 收入15000000000元, 100 200 3000",
        "https://user:${PASSWORD}@host.org http://host:8080/@ann http://a.org:80,b@c",
        "token = next_token_from_the_stream, sk-learn-is-a-library-for-machine-learning",
        f'if line == "{BEGIN}" or line.casefold_everything == "{END}":',
    ],
    ids=lambda text: text[:12],
)
def test_lookalikes_are_left_alone(text):
    assert mask_text(text, Counter()) == text


@pytest.mark.parametrize("module", [base64, datetime, random, statistics])
def test_ordinary_code_is_left_alone(module):
    source = inspect.getsource(module)
    assert mask_text(source, Counter()) == source


def test_long_repeats_do_not_make_a_pattern_backtrack():
    for unit in ("a", "a.", "a@", "1", "1 ", "1.", "+1", "eyJ-", "://a:", "a=", BEGIN, "2001:"):
        text = unit * (50_000 // len(unit))
        assert mask_text(f"{text} ann@acme.com", Counter()).endswith(f" {EMAIL}")


def test_the_stage_masks_fields_and_details_of_removed_documents():
    fields = {"url": "ftp://a:hunter2@a.org", "meta": [{"phone": "030 901820", "stars": 4}]}
    dirty = Document("a@acme.com b@acme.com", "1", "f", fields, rule="r", detail="c@acme.com")
    clean = Document("Nothing here.", "2", "f")
    build_masking(ContentKeys(), is_web=True)([dirty, clean])
    assert dirty.fields == {"url": "ftp://a:REDACTED@a.org", "meta": [{"phone": PHONE, "stars": 4}]}
    assert (dirty.text, dirty.detail, dirty.rule) == (f"{EMAIL} {EMAIL}", EMAIL, "r")
    assert dirty.masked == {"email": 2, "password": 1, "phone": 1}
    assert clean == Document("Nothing here.", "2", "f")


def test_the_key_overrides_the_preset():
    assert build_masking(ContentKeys(), is_web=False) is None
    assert build_masking(ContentKeys(mask=False), is_web=True) is None
    assert build_masking(ContentKeys(mask=True), is_web=False) is not None
