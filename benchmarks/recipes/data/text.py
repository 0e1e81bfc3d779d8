"""From documents to splits of tokens that share none of them."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.recipes.config import RecipeError, Settings
from benchmarks.recipes.data.base import SPLIT_SEED, Sampler, Source, digest
from benchmarks.recipes.data.documents import corpus_documents, folder_documents
from benchmarks.recipes.data.rows import BestFitSampler, Tokens, WindowSampler

BOUNDARY = "<|endoftext|>"
TOKENIZER_DOCUMENTS = 500_000
HELD_OUT = ("val", "test")
FOLDER_PARTS = 12  # a held-out split takes one of them at most

Documents = dict[str, Iterator[array]]  # what each split is filled from, in this order


def load_text(settings: Settings, source: Source) -> "Text":
    assert settings.train_tokens
    assert settings.held_out_tokens
    local = folder_documents(source.text_folder) if source.text_folder else None
    texts = local or corpus_documents(settings.dataset, source)
    tokenize = _with_published_tokenizer if settings.tokenizer else _with_trained_tokenizer
    documents, held_out = tokenize(settings, texts, settings.held_out_tokens)

    splits = {}
    for split, stream in documents.items():
        size = settings.train_tokens if split == "train" else held_out
        splits[split] = tokens = fill_split(stream, size)
        needed = (settings.context or 0) + 1 if local else size
        if len(tokens.ids) < needed:
            raise RecipeError(
                f"{settings.dataset} leaves the {split} split {len(tokens.ids):,} tokens, and it "
                f"needs {needed:,}. Splits share no document, so add files or divide long ones."
            )
    return Text(settings, splits)


def _with_published_tokenizer(
    settings: Settings, texts: Iterable[str], held_out: int
) -> tuple[Documents, int]:
    """One stream that fills the splits in turn, and the most tokens of a held-out one."""
    assert settings.tokenizer
    try:
        tokenizer = Tokenizer.from_pretrained(settings.tokenizer)
    except Exception as error:  # the Hub's client and its transports share no base class
        raise RecipeError(
            f"The tokenizer {settings.tokenizer} could not be downloaded ({error}). "
            "--vocabulary N trains one on the data instead."
        ) from error
    stream = _encoded(texts, tokenizer, settings)
    if isinstance(texts, list):  # a folder, which may hold less than the recipe asks for
        whole = list(stream)
        stream, held_out = iter(whole), min(held_out, sum(map(len, whole)) // FOLDER_PARTS)
    return dict.fromkeys((*HELD_OUT, "train"), stream), held_out


def _with_trained_tokenizer(
    settings: Settings, texts: Iterable[str], held_out: int
) -> tuple[Documents, int]:
    """The same, but the held-out documents are set aside before there are tokens to count."""
    least = held_out
    if isinstance(texts, list):
        least = min(least, sum(map(_least_tokens, texts)) // FOLDER_PARTS)
    rest = iter(texts)
    pools: dict[str, Iterable[str]] = {split: list(_enough(rest, least)) for split in HELD_OUT}
    seen = list(islice(rest, TOKENIZER_DOCUMENTS))
    pools["train"] = chain(seen, rest)
    tokenizer = _trained_tokenizer(settings, seen)
    return {split: _encoded(pool, tokenizer, settings) for split, pool in pools.items()}, held_out


def _least_tokens(text: str) -> int:
    """No token spans two words, and the boundary is one more."""
    return len(text.encode().split()) + 1


def _enough(texts: Iterator[str], tokens: int) -> Iterator[str]:
    """The next texts, until any vocabulary would make that many `tokens` of them."""
    for text in texts:
        yield text
        if (tokens := tokens - _least_tokens(text)) <= 0:
            return


def _trained_tokenizer(settings: Settings, texts: list[str]) -> Tokenizer:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    assert settings.vocabulary
    if not len(alphabet) < settings.vocabulary <= 2**16:
        raise RecipeError(f"--vocabulary must be from {len(alphabet) + 1} to {2**16}.")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=settings.vocabulary,
        special_tokens=[BOUNDARY],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _encoded(texts: Iterable[str], tokenizer: Tokenizer, settings: Settings) -> Iterator[array]:
    boundary, texts = tokenizer.token_to_id(BOUNDARY), iter(texts)
    tokenizer.encode_special_tokens = True  # a text that quotes the boundary does not end there
    while chunk := list(islice(texts, 256)):
        for encoding in tokenizer.encode_batch_fast(chunk, add_special_tokens=False):
            ids = encoding.ids
            yield array("H", [boundary, *ids] if settings.rows == "best_fit" else [*ids, boundary])


def fill_split(documents: Iterator[array], size: int) -> Tokens:
    """Up to `size` tokens. The rest of the document that fills the split is dropped."""
    ids, edges = array("H"), [0]
    for document in documents:
        ids.extend(document[: size - len(ids)])
        edges.append(len(ids))
        if len(ids) == size:
            break
    flat = torch.frombuffer(ids, dtype=torch.uint16) if ids else torch.empty(0)
    return Tokens(flat, edges)


class Text:
    def __init__(self, settings: Settings, splits: dict[str, Tokens]) -> None:
        assert settings.context
        assert settings.eval_size
        self.splits, self.context = splits, settings.context
        self.rows = BestFitSampler if settings.rows == "best_fit" else WindowSampler
        self.input_shape: tuple[int, ...] = (self.context,)
        self.description = {
            "unit": "tokens",
            **{split: len(tokens.ids) for split, tokens in splits.items()},
            "sha256": digest(tokens.ids for tokens in splits.values()),
        }
        # So that a run which began with any other tokenizer is told why it differs.
        if not settings.tokenizer:
            self.description["tokenizer"] = "trained without the held-out documents"
        self.probes = {
            split: self.rows(tokens, self.context, SPLIT_SEED).draw(settings.eval_size)
            for split, tokens in splits.items()
        }

    def sampler(self, seed: int, client: int) -> Sampler:
        return self.rows(self.splits["train"], self.context, seed)
