"""Which texts go both ways, so that a shortcut that is wrong is found out."""

_FIRST_CHARACTERS = 20_000
_LATER_SHARE = 0.01


class Sample:
    """Takes the first texts, and then an even share of all characters."""

    def __init__(self) -> None:
        self._credit: float = _FIRST_CHARACTERS

    def takes(self, text: str) -> bool:
        size = len(text) + 1
        self._credit += _LATER_SHARE * size
        if is_taken := self._credit > 0:
            self._credit -= size
        return is_taken
