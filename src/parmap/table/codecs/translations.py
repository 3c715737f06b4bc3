"""Values of HF's `TranslationVariableLanguages`."""

from collections.abc import Collection, Mapping
from typing import Any


def as_parallel_lists(value: Any, languages: Collection[str] | None) -> Any:
    """Turn `{"de": "Katze", "fr": ["chat", "chatte"]}` into a list of languages and one of texts, both sorted."""
    if not isinstance(value, Mapping) or value.keys() == {"language", "translation"}:
        return value
    if languages and (unknown := [language for language in value if language not in languages]):
        raise ValueError(f"the languages {unknown} are not among the feature's: {list(languages)}")
    given = {language: [texts] if isinstance(texts, str) else texts or () for language, texts in value.items()}
    pairs = sorted((language, text) for language, texts in given.items() for text in texts)
    return {"language": [language for language, _ in pairs], "translation": [text for _, text in pairs]}
