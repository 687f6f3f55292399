"""The byte vocabulary: a token's id is its byte's value, and one more id ends a document."""

import numpy as np
from numpy.typing import NDArray

END_TOKEN = 256
TOKEN_TYPE = np.dtype("<u2")

# Ends each document in decoded text. UTF-8 never uses this byte, so no text can imitate it.
END_MARK = b"\xff"
# Begins a document that is a chat. UTF-8 never uses this byte either.
CHAT_MARK = b"\xfe"


def tokenize(text: bytes) -> NDArray[np.uint16]:
    """The tokens of any stretch of UTF-8 text with end marks."""
    tokens = np.frombuffer(text, np.uint8).astype(TOKEN_TYPE)
    tokens[tokens == END_MARK[0]] = END_TOKEN
    return tokens
