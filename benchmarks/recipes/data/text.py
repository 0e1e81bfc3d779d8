"""From documents to splits of tokens that share none of them."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.recipes.config import RecipeError, Settings
from benchmarks.recipes.data.base import SPLIT_SEED, Sampler, Source, digest
from benchmarks.recipes.data.documents import corpus_documents, folder_documents
from benchmarks.recipes.data.rows import BestFitSampler, Tokens, WindowSampler

BOUNDARY = "<|endoftext|>"
TOKENIZER_DOCUMENTS = 500_000


def load_text(settings: Settings, source: Source) -> "Text":
    assert settings.train_tokens
    assert settings.held_out_tokens
    local = folder_documents(source.text_folder) if source.text_folder else None
    tokenizer = _tokenizer(settings, local or corpus_documents(settings.dataset, source))
    texts = local or corpus_documents(settings.dataset, source)
    documents = _encoded(texts, tokenizer, boundary_first=settings.rows == "best_fit")
    held_out = settings.held_out_tokens
    if local:  # a folder may hold less than the recipe asks for
        whole = list(documents)
        documents, held_out = iter(whole), min(held_out, sum(map(len, whole)) // 12)

    sizes = {"val": held_out, "test": held_out, "train": settings.train_tokens}
    splits = {}
    for split, size in sizes.items():
        splits[split] = tokens = fill_split(documents, size)
        needed = (settings.context or 0) + 1 if local else size
        if len(tokens.ids) < needed:
            raise RecipeError(
                f"{settings.dataset} leaves the {split} split {len(tokens.ids):,} tokens, and it "
                f"needs {needed:,}. Splits share no document, so add files or divide long ones."
            )
    return Text(settings, splits)


def _tokenizer(settings: Settings, texts: Iterable[str]) -> Tokenizer:
    if settings.tokenizer:
        try:
            return Tokenizer.from_pretrained(settings.tokenizer)
        except Exception as error:  # the Hub's client and its transports share no base class
            raise RecipeError(
                f"The tokenizer {settings.tokenizer} could not be downloaded ({error}). "
                "--vocabulary N trains one on the data instead."
            ) from error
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
    tokenizer.train_from_iterator(list(islice(texts, TOKENIZER_DOCUMENTS)), trainer)
    return tokenizer


def _encoded(texts: Iterable[str], tokenizer: Tokenizer, boundary_first: bool) -> Iterator[array]:
    boundary, texts = tokenizer.token_to_id(BOUNDARY), iter(texts)
    tokenizer.encode_special_tokens = True  # a text that quotes the boundary does not end there
    while chunk := list(islice(texts, 256)):
        for encoding in tokenizer.encode_batch_fast(chunk, add_special_tokens=False):
            ids = encoding.ids
            yield array("H", [boundary, *ids] if boundary_first else [*ids, boundary])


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
        self.probes = {
            split: self.rows(tokens, self.context, SPLIT_SEED).draw(settings.eval_size)
            for split, tokens in splits.items()
        }

    def sampler(self, seed: int, client: int) -> Sampler:
        return self.rows(self.splits["train"], self.context, seed)
