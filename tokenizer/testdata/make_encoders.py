"""Writes encoders.json: what the tokenizers library makes of hard texts and pairs, with small and published encoders.

Run from the tokenizer folder: python testdata/make_encoders.py
"""

import json
import random
import unicodedata
import zlib

from huggingface_hub import hf_hub_download
from make_fixtures import ATOMS, HERE, TEXTS, write_json
from tokenizers import Encoding, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

PUBLISHED = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "google/flan-t5-small",
]
MORE = ["İSTANBUL ΟΔΟΣ Éa ﬁ ｶﾞ ™ [MASK] a[SEP]b <mask> <extra_id_0>x", "do not , isn't it ? " + "ab" * 51, "ー\r\n゛"]
# The words of each text, the length, the strategy and the side.
PAIRS = [
    (a, b, length, strategy, side)
    for a, b in [(0, 0), (1, 9), (9, 1), (6, 7), (7, 6), (7, 7)]
    for length, strategy, side in [
        (0, "longest_first", "right"),
        (12, "longest_first", "right"),
        (13, "longest_first", "left"),
        (11, "only_first", "right"),
        (11, "only_second", "left"),
    ]
]


def small(corpus: list[str]) -> dict[str, Tokenizer]:
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    bert = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    bert.normalizer, bert.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    bert.post_processor, bert.decoder = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)), decoders.WordPiece()
    bert.train_from_iterator(corpus, trainers.WordPieceTrainer(vocab_size=200, special_tokens=special))
    albert = Tokenizer(models.Unigram())
    steps = [normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase(), normalizers.Strip()]
    albert.normalizer, albert.decoder = normalizers.Sequence(steps), decoders.Metaspace()
    albert.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])
    marks = [("[CLS]", 2), ("[SEP]", 3)]
    albert.post_processor = processors.TemplateProcessing("$A [SEP] [CLS]:2", "$B:1 [SEP] $A [CLS]:2", marks)
    trainer = trainers.UnigramTrainer(vocab_size=120, special_tokens=special, unk_token="[UNK]")
    albert.train_from_iterator(corpus, trainer)
    pieces = [tuple(piece) for piece in json.loads(albert.to_str())["model"]["vocab"]]
    pieces += [(f"<0x{byte:02X}>", 0.0) for byte in range(0x80, 0xE8)] + [pieces[9]]
    fallback = Tokenizer(models.Unigram(pieces, 1, byte_fallback=True))
    fallback.normalizer, fallback.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Whitespace()
    fallback.add_special_tokens(["[PAD]", "<new>"])
    clip = Tokenizer(models.BPE(unk_token="[UNK]", end_of_word_suffix="</w>", continuing_subword_prefix=""))
    spaces = normalizers.Replace(Regex(r"\s+"), " ")
    clip.normalizer = normalizers.Sequence([normalizers.NFC(), spaces, normalizers.Lowercase()])
    words = pre_tokenizers.Split(Regex(r"'s|'t|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"), "removed", invert=True)
    clip.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    clip.post_processor = processors.RobertaProcessing(marks[1], marks[0], False, False)
    clip.decoder = decoders.ByteLevel()
    clip.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=200, special_tokens=special, end_of_word_suffix="</w>"))
    return {"bert": bert, "albert": albert, "fallback": fallback, "clip": clip}


def checksum(*values: object) -> int:
    return zlib.crc32(json.dumps(values, ensure_ascii=False, separators=(",", ":")).encode())


def offsets(e: Encoding, *texts: str) -> int:
    """0 where sherd's differ by design: they take in a composed accent, and give a fallback byte its own character."""
    if any(unicodedata.combining(c) or "\u1160" <= c <= "\u11ff" for c in "".join(texts)) or "<0x" in "".join(e.tokens):
        return 0
    sources = zip(e.sequence_ids, e.offsets, strict=True)
    return checksum(*([0, 0, 0] if i is None else [i + 1, *(len(texts[i][:n].encode()) for n in s)] for i, s in sources))


def expectations(tokenizer: Tokenizer, texts: list[str]) -> dict[str, object]:
    """Checksums keep the file small. A pair that cannot be cut has 0."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    singles = [tokenizer.encode(text) for text in texts]
    decoded = [zlib.crc32(tokenizer.decode(e.ids, skip_special_tokens=False).encode()) for e in singles]
    pairs, located = [], [offsets(e, text) for e, text in zip(singles, texts, strict=True)]
    for a, b, length, strategy, side in PAIRS:
        tokenizer.enable_truncation(length or 999, strategy=strategy, direction=side)
        try:
            both = " ".join("theandrst"[:a]), " ".join("rsteandth"[:b])
            e = tokenizer.encode(*both)
            pairs.append(checksum(e.ids, e.type_ids))
            located.append(offsets(e, *both))
        except Exception:  # noqa: BLE001 (the library raises no narrower one)
            pairs.append(0)
            located.append(0)
    pad = next(t for t in map(tokenizer.token_to_id, ["<pad>", "[PAD]"]) if t is not None)
    sums = [checksum(e.ids, e.type_ids) for e in singles]
    return {"singles": sums, "decoded": decoded, "pairs": pairs, "offsets": located, "pad": pad}


def main() -> None:
    rng = random.Random(1)
    texts = TEXTS[1:] + MORE + ["".join(rng.choices(ATOMS, k=25)) for _ in range(10)]
    results = {}
    for name, tokenizer in small((HERE.parents[1] / "LICENSE").read_text().splitlines() + TEXTS[:6]).items():
        results[name] = {"file": json.loads(tokenizer.to_str())} | expectations(tokenizer, texts)
    for name in PUBLISHED:
        results[name] = expectations(Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")), texts)
    pairs = [dict(zip(["a", "b", "length", "strategy", "side"], pair, strict=True)) for pair in PAIRS]
    write_json(HERE / "encoders.json", {"texts": texts, "pairs": pairs, "models": results})


if __name__ == "__main__":
    main()
