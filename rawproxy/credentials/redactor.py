"""Takes secrets out of text, also where they have been escaped for JSON or a URL."""

import functools
import re
from collections.abc import Collection, Hashable, Iterable
from urllib.parse import quote

REDACTED = "[redacted]"
TOKEN_PREFIX = "rp_"  # Tokens from `rawproxy token` begin with this, so they can be spotted without being known.
MIN_SECRET_CHARS = 4  # A shorter secret is a placeholder such as `x`, and hiding it would blot out ordinary words.
# A shorter key is not removed from answers, since an answer may well mention a placeholder key such as `ollama`.
MIN_KEY_CHARS = 20
MAX_RETIRED = 256

_WORD = re.compile(r"[A-Za-z0-9]+")  # Matches a run of the characters that neither JSON nor a URL escapes.
_OWN_TOKEN = re.compile(r"rp(?:_|%5[fF]|\\+u005[fF])[A-Za-z0-9]{32,}")
# Secrets are indexed by a *mark*: their last run of four letters or digits. The last run is used because secrets often
# begin alike.
_MARKS = re.compile(r"(?=([A-Za-z0-9]{4}))")
_LAST_MARK = re.compile(r".*([A-Za-z0-9]{4})", re.DOTALL)


class Redactor:
    """Hides secrets in logs and messages.

    The secrets are indexed, so hiding thousands costs no more than hiding one.
    """

    def __init__(self, secrets: Collection[str] = ()) -> None:
        self._current: Collection[str] = ()
        # The secrets that are in no current config, as an ordered set with the oldest first.
        self._retired: dict[str, None] = {}
        self._held: dict[Hashable, Collection[str]] = {}  # The secrets in use that are in no config, by their owner.
        self._by_mark: dict[str, set[str]] = {}
        self.learn(secrets)

    def learn(self, secrets: Collection[str]) -> None:
        """Starts hiding the secrets of a new config.

        Secrets that only the old config had stay hidden for a while, since running streams and late clients still use
        them.
        """
        if secrets is not self._current:
            before = set(self._current)
            self._current = secrets
            self._index(set(secrets) - before)
            self._retire(before.difference(secrets))

    def hold(self, owner: Hashable, secrets: Collection[str]) -> None:
        """Hides secrets such as a cloud's short-lived token, until their owner has new ones and for a while after."""
        earlier = self._held.get(owner, ())
        self._held[owner] = secrets
        self._index(secrets)
        self._retire(earlier)

    def _retire(self, secrets: Iterable[str]) -> None:
        """Notes that hidden secrets are no longer in use. The latest few hundred stay hidden."""
        for secret in secrets:
            self._retired.pop(secret, None)
            self._retired[secret] = None
        if len(self._retired) > MAX_RETIRED:
            forgotten = list(self._retired)[:-MAX_RETIRED]
            self._retired = dict.fromkeys(list(self._retired)[-MAX_RETIRED:])
            for secret in set(forgotten).difference(self._current, *self._held.values()):
                self._unindex(secret)

    def learn_token(self, token: str) -> None:
        """Hides a client's token from now on. The config held only its hash, so we first saw it in a request."""
        if not _OWN_TOKEN.fullmatch(token):
            self._index([token])

    def hide(self, text: str) -> str:
        """Returns the text with each secret replaced. Call it before shortening, which could leave half a secret."""
        if "rp" in text:
            text = _OWN_TOKEN.sub(REDACTED, text)
        marks = self._by_mark and self._by_mark.keys() & ["", *_MARKS.findall(text)]
        if not marks:
            return text
        suspects = [secret for mark in marks for secret in self._by_mark.get(mark, ())]
        escaped = "\\" in text or "%" in text
        found = [secret for secret in suspects if secret in text or (escaped and _longest_word(secret) in text)]
        for secret in sorted(found, key=lambda secret: (-len(secret), secret)):
            text = _without(text, secret)
        return text

    def _index(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            if len(secret) >= MIN_SECRET_CHARS:
                self._by_mark.setdefault(_mark(secret), set()).add(secret)

    def _unindex(self, secret: str) -> None:
        mark = _mark(secret)
        if others := self._by_mark.get(mark, set()) - {secret}:
            self._by_mark[mark] = others
        else:
            self._by_mark.pop(mark, None)


@functools.lru_cache(maxsize=1024)
def sign_of_key(key: str) -> bytes | None:
    """Returns bytes that every spelling of the key contains, or None if the key is too short to be sought."""
    return _longest_word(key).encode() if len(key) >= MIN_KEY_CHARS else None


def without_key(key: str, data: bytes) -> bytes:
    """Removes a vendor's key from bytes that go to the client. Returns `data` itself if the key is not there."""
    sign = sign_of_key(key)
    if sign is None or sign not in data:
        return data
    text = data.decode(errors="surrogateescape")
    cleaned = _without(text, key)
    return data if cleaned == text else cleaned.encode(errors="surrogateescape")


def _without(text: str, secret: str) -> str:
    if "\\" not in text and "%" not in text:
        return text.replace(secret, REDACTED)
    if not all(word in text for word in _WORD.findall(secret)):
        return text
    return re.sub("".join(map(_char_spellings, secret)), REDACTED, text)


def _mark(secret: str) -> str:
    if (end := secret[-4:]).isalnum() and end.isascii():
        return end
    return found[1] if (found := _LAST_MARK.match(secret)) else ""


@functools.lru_cache(maxsize=1024)
def _longest_word(secret: str) -> str:
    return str(max(_WORD.findall(secret), key=len, default=""))


def _char_spellings(char: str) -> str:
    """Returns a pattern for the character as it is, and as URLs and JSON escape it.

    Several backslashes are allowed, because they double when one vendor quotes another's JSON inside its own.
    """
    if _WORD.match(char):
        return char
    percent = f"%{ord(char):02x}" if char.isascii() else quote(char, errors="replace")
    return rf"(?:(?i:{percent}|\\{{1,4}}u{ord(char):04x})|\\{{0,7}}{re.escape(char)})"
