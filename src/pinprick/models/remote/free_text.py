"""Matches a language model's short reply to the class list.

A wrong match would be a false success, so any doubt gives no match.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

type _Words = tuple[str, ...]

_MAX_OTHER_WORDS = 24
_DOUBT_PATTERN = re.compile(
    r"no|not|non|none|nor|neither|never|nothing|without|cannot|cant|isnt|\w+n't|or|but|if|whether"
    r"|either|than|instead|except|unlike|unlikely|doubt\w*|unable|unsure|unclear|uncertain|unknown"
    r"|sorry|error|exception|fail\w*|unavailable|invalid|exceeded|denied|blocked|timeout|[?]"
)
"""Words that negate a class, offer an alternative to it, or belong to a refusal or an error."""
_FUNCTION_WORD_PATTERN = re.compile(
    r"\w|an|the|it|is|in|on|up|of|to|can|one|yes|no|none|other|unknown|image|photo|picture"
)
"""A class with such a name also occurs in sentences that do not mean it."""


class FreeTextMatcher:
    def __init__(self, class_names: Sequence[str]) -> None:
        self._class_names = set(class_names)
        full_names: dict[_Words, set[str]] = defaultdict(set)
        synonyms: dict[_Words, set[str]] = defaultdict(set)
        for name in class_names:
            full_names[_split_words(name)].add(name)
            for synonym in re.split("[,/]", re.sub(r"^n\d{8}\b", "", name)):
                synonyms[_split_words(synonym)].add(name)
        self._names_by_phrase = {
            phrase: names for phrase, names in (synonyms | full_names).items() if phrase
        }
        self._max_phrase_length = max(map(len, self._names_by_phrase), default=0)

    def find_classes(self, text: str) -> set[str]:
        """Return the classes that `text` may mean: one for a match, several if it is ambiguous."""
        if text.strip() in self._class_names:
            return {text.strip()}
        words = _split_words(text)
        if words in self._names_by_phrase:
            return self._names_by_phrase[words]
        if answer := re.match(r"\W*(yes|no)\W*?[,.!]", text.casefold()):
            names = self._names_by_phrase.get((answer[1],))
            if names and not {"yes", "no"} - {answer[1]} & set(words):
                return names
        names, other_words = self._find_mentions(words)
        is_doubtful = len(other_words) > _MAX_OTHER_WORDS or any(
            map(_DOUBT_PATTERN.fullmatch, other_words)
        )
        return set() if is_doubtful else names

    def _find_mentions(self, words: _Words) -> tuple[set[str], list[str]]:
        """Prefers the longest phrase, so "hot dog" does not also mention "dog"."""
        names: set[str] = set()
        other_words, mention_end = [], 0
        for start, word in enumerate(words):
            for end in range(min(len(words), start + self._max_phrase_length), start, -1):
                if end > mention_end and (matches := self._match_phrase(words[start:end])):
                    names |= matches
                    mention_end = end
            if start >= mention_end:
                other_words.append(word)
        return names, other_words

    def _match_phrase(self, phrase: _Words) -> set[str] | None:
        """The last word may be plural."""
        *head, last = phrase
        for word in (last, last.removesuffix("s"), last.removesuffix("es")):
            is_specific = head or not _FUNCTION_WORD_PATTERN.fullmatch(word) or word.isdigit()
            if is_specific and (names := self._names_by_phrase.get((*head, word))):
                return names
        return None


def _split_words(text: str) -> _Words:
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    # A decimal number and "cat-like" are one word each, so neither mentions a class.
    return tuple(re.findall(r"\d+\.\d+|[^\W_]+(?:'t|-like|-free)?|[?]", text))
