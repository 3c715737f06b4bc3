"""Lets a tokenizer of transformers encode through a faster engine while a map or stream calls its function.

    tokenizer(...) ──► hooks.py ──► shortcut.py ──► encoder.py ──► engines.py ──► byte_pairs.py or word_pieces.py
    apply_chat_template ─┘           └──► chat.py

`hooks.py` catches the calls of the thread that runs a job, and `shortcut.py` decides which of them are served. An
engine gives a text's ids, and `encoder.py` adds the special tokens, truncates and pads. `sample.py` picks the texts
that are also given to transformers, for comparison.
"""
