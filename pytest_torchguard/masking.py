"""Keeping secrets out of all output. Reports get published, and the baseline gets committed.

A secret is the password in a URL, or the value of a variable or flag whose name says that it is one.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

#: The same for every secret, so that a baseline's entry still matches after a rotation. In a rule it matches anything.
MASK = "***"

_ENDINGS = ("TOKEN", "SECRET", "SECRETS", "PASSWORD", "PASSWD", "PASSPHRASE", "APIKEY", "CREDENTIAL", "CREDENTIALS")
_WORDS = ("AUTH", "DSN", "PASS", "PAT")
#: Alone, these are a dict's key and the current folder.
_LATER_WORDS = ("KEY", "KEYS", "PWD")
#: As in HF_TOKEN_PATH, which only says where a secret is.
_PLACES = ("DIR", "FILE", "PATH", "SOCK")
#: A shorter value, such as `1` or `false`, would turn up everywhere.
_SHORTEST = 6

# These are compiled only when a run needs them.
_URL_PASSWORD = r"(://[^\s/:@]*:)([^\s/'\"]+)(?=@)"
_NAME = r"(?<![\w-])(?:[\w-]+=|--[\w-]+ (?!-))"
_VALUE = r"(['\"]).+?\1|[^\s'\"&;,)\]]+"

_environ = os.environ  # a test may put something else in its place
_known: set[str] = set()


def _is_secret(name: str) -> bool:
    words = name.upper().replace("-", "_").strip("_").split("_")
    says_so = any(word.endswith(_ENDINGS) or word in _WORDS for word in words)
    return words[-1] not in _PLACES and (says_so or name == "KEY" or any(word in _LATER_WORDS for word in words[1:]))


@functools.lru_cache(4096)  # each finding has the whole environment read again
def remember(name: str, value: str) -> None:
    """Mask this variable's value from now on, if it is a secret. A test may remove the variable before its check."""
    secrets = [value.strip()] if _is_secret(name) else []
    if "@" in value:
        secrets += [unquote(password) for _, password in re.findall(_URL_PASSWORD, value)]
    for secret in secrets:
        if len(secret) >= _SHORTEST:
            _known.update((secret, repr(secret)[1:-1], quote(os.fsencode(secret), safe="")))


def read_environment() -> None:
    for name, value in list(_environ.items()):
        remember(name, value)


def later_secrets() -> list[str]:
    """Those that the watcher's own environment lacks, because a conftest or a test has set them."""
    read_environment()
    return list(_known - _at_start)


def add_secrets(secrets: Iterable[str]) -> None:
    _known.update(secrets)


def masked(text: str) -> str:
    """Call this before a text is shortened, because half a secret can't be recognised."""
    for secret in sorted((each for each in list(_known) if each in text), key=len, reverse=True):
        # A password such as `postgres` is also a part of innocent names.
        pattern = rf"\b{secret}\b(?!://)" if secret.isalpha() else re.escape(secret)
        text = re.sub(pattern, MASK, text)
    if "@" in text:
        text = re.sub(_URL_PASSWORD, rf"\1{MASK}", text)
    for name in reversed(list(re.finditer(_NAME, text))) if "=" in text or "--" in text else ():
        if _is_secret(name[0][:-1]) and (value := re.compile(_VALUE).match(text, name.end())):
            # In `login(token=token)`, the value is only a name in Python code.
            if (mark := value[1] or "") or not text.endswith(("(", ", "), 0, name.start()):
                text = f"{text[: value.start()]}{mark}{MASK}{mark}{text[value.end() :]}"
    return text


read_environment()
_at_start = frozenset(_known)
