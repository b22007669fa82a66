"""The order in which rows start: those whose prompts begin alike go together.

Their prefix is then computed once, however small the prefix cache, and attention reads it once for all of them.
"""

from __future__ import annotations

import json
from collections.abc import Iterable

from pipeline.data.sample import Sample
from pipeline.generation.conversation import Conversation

_PIECE_CHARACTERS = 512  # about 128 tokens. To share less is not worth a change of order.


def by_shared_prefix(conversations: Iterable[Conversation]) -> list[Conversation]:
    """A row moves up behind the earlier rows that share its longest prefix. The others keep their order."""
    first_rows: dict[int, int] = {}  # by a prefix's hash; a collision only costs some sharing

    def path(conversation: Conversation) -> list[int]:
        """For each longer prefix of its prompt, and then for the whole, the first row that has it."""
        text, prefix_hash, rows = _unrendered_prompt(conversation.sample), 0, []
        for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
            prefix_hash = hash((prefix_hash, text[end - _PIECE_CHARACTERS : end]))
            rows.append(first_rows.setdefault(prefix_hash, conversation.row))
        return [*rows, conversation.row]

    paths = {conversation: path(conversation) for conversation in conversations}
    return sorted(paths, key=paths.__getitem__)


def _unrendered_prompt(sample: Sample) -> str:
    """It begins alike where the first prompt does, and needs no tokenizer. Templates put tools before the messages."""
    return json.dumps([sample.template_args, sample.turns[:1], sample.text, sample.token_ids], ensure_ascii=False)
