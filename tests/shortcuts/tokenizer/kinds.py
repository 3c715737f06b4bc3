"""The tokenizers, calls and texts that the shortcut is compared on."""

import os
import random
from functools import cache

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

PROSE = [
    "The ferry doesn't leave before 10:45, so we've time for coffee.  It'll cost $12.50 (or €11).\n\nWho's paying?",
    "Die Straßenbahn fährt um 7 Uhr; Fußgänger überqueren die Brücke, während Möwen „laut“ kreischen.",
    "¿Cuántos años tenía el niño? ¡Cumplió 12 en otoño! La cigüeña volvió al campanario.",
    "Вчера в Самаре шёл дождь, и трамвай № 20 опоздал на 15 минут. «Ничего страшного», — сказал водитель.",
    "今天早上八点，我们在车站等了30分钟。火车晚点了，“没关系”，她说。",
    "def total(rows):\n\treturn sum(row['n'] for row in rows)  # 1000000 rows\r\n    \n",
]
_PIECES = [
    *(" ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\u2028", "\x85", "\x00", "\x7f", "\x04"),
    *("a", "the", "ing", "I", "'s", "'LL", "'", "1", "2024", "0000", "٣", "½", ".", "...", "##", "▁", "Ġ", "x" * 99),
    *("é", "e\u0301", "\u0301", "\u0344", "\u200d", "\u200b", "\ufeff", "\ufffd", "ª", "ſ", "İ", "Σ", "ß", "ﬁ", "ｶﾞ"),
    *("한", "\u1112\u1161", "中", "。", "ำ", "कि", "\u0600", "👩‍💻", "🇩🇪", "\U000e0041", "\U0010ffff"),
    *(
        "<|endoftext|>",
        "<|im_start|>",
        "<|im_end|",
        "<s>",
        "</s>",
        "<mask>",
        "[SEP]",
        "[sep]",
        "<extra_id_1>",
        "＜/s＞",
    ),
    *("<left>", "<right>", "word", "wordy", "<a", "<ab>", "b>"),
]


def odd_texts(count, seed=0):
    rng = random.Random(seed)

    def piece():
        if rng.random() < 0.8:
            return rng.choice(_PIECES)
        return chr(rng.randrange(*rng.choice([(0, 0x80), (0x80, 0x3400), (0xE000, 0x20000)])))

    return ["".join(piece() for _ in range(rng.randrange(12))) for _ in range(count)]


def long_texts():
    """Engines cut a long text into parts, which must not show."""
    return [" ".join(PROSE * 30), "中文，测试abc" * 2000, "unaffable\t" * 1500, "é" * 12_000 + " a", " " * 3000 + "a b"]


@cache
def published(name):
    files = ("config.json", "tokenizer_config.json", "tokenizer.json")
    paths = [try_to_load_from_cache(name, file) or hf_hub_download(name, file) for file in files]
    tokenizer = AutoTokenizer.from_pretrained(os.path.dirname(paths[0]))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


@cache
def _small_vocabulary():
    backend = Tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    # Trained on whole texts, it has tokens that span words, so a cut in a wrong place changes the ids.
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, max_token_length=6, show_progress=False)
    backend.train_from_iterator(PROSE * 3 + odd_texts(300, seed=1), trainer)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return backend.to_str()


def assembled(description=None, added=(), ignore_merges=False, **parts):
    """A byte-level BPE tokenizer with the given parts. By default it is small, so that its engine is soon built."""
    backend = Tokenizer.from_str(description or _small_vocabulary())
    backend.model.ignore_merges = ignore_merges
    for name, part in parts.items():
        setattr(backend, name, part)
    backend.add_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", pad_token="<|endoftext|>")


def _split(digits):
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    rest = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    cut = pre_tokenizers.Split(Regex(words + digits + rest), "isolated")
    return pre_tokenizers.Sequence([cut, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


PUBLISHED = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/roberta-base",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-uncased",
]
PARTS = {
    "as Qwen": {"normalizer": normalizers.NFC(), "pre_tokenizer": _split(r"\p{N}")},
    "as Llama 3": {
        "pre_tokenizer": _split(r"\p{N}{1,3}"),
        "ignore_merges": True,
        "post_processor": processors.TemplateProcessing(single="<s>:0 $A:1", special_tokens=[("<s>", 5)]),
    },
    "single digits": {
        "pre_tokenizer": pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        )
    },
    "a space in front": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
    "added tokens": {
        "added": [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("word", single_word=True),
            AddedToken("b>", normalized=True),
            *(AddedToken(content, normalized=False) for content in ("<a", "<ab>", "  ", "\n\n")),
        ]
    },
}
EVERY_FIELD = {"return_token_type_ids": True, "return_special_tokens_mask": True, "return_length": True}
CALLS = {
    "batch": lambda tokenizer, texts: tokenizer(texts),
    "one text": lambda tokenizer, texts: [tokenizer(text, **EVERY_FIELD) for text in texts],
    "encode": lambda tokenizer, texts: [tokenizer.encode(text, add_special_tokens=False) for text in texts],
    "truncated and padded": lambda tokenizer, texts: tokenizer(
        texts, truncation=True, padding="max_length", max_length=24, **EVERY_FIELD
    ),
    "padded left, as arrays": lambda tokenizer, texts: tokenizer(
        tuple(texts), padding=True, padding_side="left", pad_to_multiple_of=8, return_tensors="np", **EVERY_FIELD
    ),
    "targets": lambda tokenizer, texts: tokenizer(texts, text_target=texts[::-1], max_length=9, truncation=True),
}


def plain(result):
    """Return all that a result holds, with its types and the order of its fields."""
    if isinstance(result, list):
        return [plain(item) for item in result] if result and not isinstance(result[0], int) else result
    if hasattr(result, "dtype"):
        return result.dtype, result.tolist()
    if hasattr(result, "n_sequences"):
        return type(result), result.n_sequences, [(name, plain(values)) for name, values in result.items()]
    return result
