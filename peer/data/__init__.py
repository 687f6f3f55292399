"""Turns text into the batches that a peer trains on.

Text is either local (the files given to --data, a copy from another peer, or the builtin corpus), or streamed
from the Hugging Face Hub or from URLs. Both kinds go through the same three steps:

    bytes to documents      decoding.py, records.py, columns.py, conversations.py
    documents to tokens     tokenizer.py, bundle.py, chat_template.py, sandbox.py
    tokens to sequences     packing.py

Local text is tokenized once and cached on disk (files.py, corpus.py). Streamed text is tokenized a little
ahead of training (stream_corpus.py, stream_reader.py), as download.py fetches it. Either corpus is divided
into numbered units, and each commit deals the members different units. The trainer gets its batches from
`DataLoader`, in reader.py.

Peers that share a corpus must get the same tokens from it, and saved positions count those tokens. So nothing
that decides a token, a unit or a digest may change between releases. The tests in tests/golden pin them.
"""
