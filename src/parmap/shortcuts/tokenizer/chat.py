"""Renders a chat template without the passes in which transformers copies a chat into plain data.

For messages that hold just a role and a text those passes change nothing, and they take as long as the template.
"""

import re
import sys
from functools import lru_cache
from typing import Any

_SCALARS = frozenset({str, bool, int, float, type(None)})
_OTHER_KINDS = ("tools", "documents", "return_assistant_tokens_mask", "continue_final_message")
# Such a template gives another text each time, so it could not be checked.
_UNSTEADY = re.compile("random|lipsum|strftime_now")


def is_plain(chat: Any) -> bool:
    return type(chat) is list and all(
        type(message) is dict and len(message) == 2 and type(message.get("role")) is type(message.get("content")) is str
        for message in chat
    )


def render(conversations: list[Any], chat_template: str, **variables: Any) -> list[str] | None:
    """Take the keywords of `render_jinja_template`, and return its texts. None leaves the call to it."""
    if any(variables.pop(name) not in (None, False) for name in _OTHER_KINDS):
        return None
    if not (_SCALARS.issuperset(map(type, variables.values())) and all(map(is_plain, conversations))):
        return None
    if (template := _compiled(chat_template)) is None:
        return None
    return [template.render(messages=chat, tools=None, documents=None, **variables) for chat in conversations]


@lru_cache(maxsize=16)
def _compiled(source: str) -> Any:
    """Return the template, in a copy of transformers' sandbox that remembers its verdicts."""
    if _UNSTEADY.search(source):
        return None
    theirs = sys.modules["transformers.utils.chat_template_utils"]._compile_jinja_template(source).environment
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: object, name: str, value: object) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = theirs.is_safe_attribute(owner, name, value)
        return verdicts[key]

    sandbox = theirs.overlay()
    sandbox.is_safe_attribute = is_safe_attribute
    template = sandbox.from_string(source)
    template.globals = dict(template.globals)  # Its ChainMap is slow to read, which each rendering does.
    return template
