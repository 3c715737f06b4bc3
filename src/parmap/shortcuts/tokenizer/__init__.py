"""Lets a tokenizer of transformers encode through a faster engine while a map or stream calls its function.

tokenizer(...) ──► transformers' own code ──► FastBackend ──► engine: a text's ids
      shortcut.py hooks in here, for the      backend.py adds special tokens, truncates, pads,
      thread that makes the calls             and compares a sample with the tokenizer's own result
"""
