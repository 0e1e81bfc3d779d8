"""Where text comes from: a published corpus, or a folder in which each file is a document."""

import random
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import chardet

from benchmarks.recipes.config import RecipeError
from benchmarks.recipes.data.base import SPLIT_SEED, Source

SUFFIXES = (".txt", ".text", ".md", ".rst")
# Ordinary text can look like one of these encodings: "+Projects" is valid UTF-7.
SEVEN_BIT = ("utf-7", "hz", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr")
# name: repository, folder of Parquet files, revision
CORPORA = {
    "fineweb-edu": (
        "HuggingFaceFW/fineweb-edu",
        "sample/10BT",
        "593b3a867298afb8ce42625a270ef20ddcad28f9",
    ),
    "climbmix": ("karpathy/climbmix-400b-shuffle", "", "main"),
}


def folder_documents(folder: Path) -> list[str]:
    """The folder's texts, shuffled so that no split is one corner of it."""
    paths = [
        path
        for path in sorted(folder.rglob("*"), key=lambda path: path.parts)
        if path.suffix.lower() in SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    # A copy of a document could land in another split than the original.
    texts = [text for text in dict.fromkeys(map(read_text, paths)) if text]
    if not texts:
        raise RecipeError(f"{folder} holds no text in files ending in {', '.join(SUFFIXES)}.")
    random.Random(SPLIT_SEED).shuffle(texts)
    return texts


def read_text(path: Path) -> str:
    """The same text, whichever encoding and line ends the file was saved with."""
    raw = path.read_bytes()
    if _is_cut_short(raw):  # it would pass for an older encoding, with a wrong last character
        raise RecipeError(f"{path} ends in the middle of a UTF-8 character: mend it, or move it.")
    found = chardet.detect(raw, max_bytes=len(raw) + 1, exclude_encodings=SEVEN_BIT)
    try:
        text = raw.decode(found["encoding"] or "utf-8")
    except UnicodeDecodeError as error:
        raise RecipeError(f"{path} is not text ({error}): save it as UTF-8, or move it.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text).lstrip("\n").rstrip()


def _is_cut_short(raw: bytes) -> bool:
    try:
        raw.decode("utf-8")
    except UnicodeDecodeError as error:
        return error.reason == "unexpected end of data"
    return False


def corpus_documents(name: str, source: Source) -> Iterator[str]:
    """The corpus in its published order, from a local copy or else streamed from the Hub."""
    import datasets

    if name not in CORPORA:
        raise RecipeError(
            f"This recipe takes text: --dataset is {', '.join(CORPORA)} or a folder of text files, "
            f"and {name!r} is none of them."
        )
    repository, folder, revision = CORPORA[name]
    copy, pattern = source.directory.expanduser() / name, Path(folder, "*.parquet").as_posix()
    files = [str(path) for path in sorted(copy.glob(pattern))]
    advice = (
        f"`hf download {repository} --repo-type dataset --revision {revision} --include "
        f"'{pattern}' --local-dir {copy}` makes a local copy, of which the first files are enough. "
        "The recipe also runs with --dataset FOLDER, on a folder of text files."
    )
    if not files and not source.download:
        raise RecipeError(f"{name} is not in {copy}. --download streams it from the Hub. {advice}")
    try:
        files = files or [f"hf://datasets/{repository}@{revision}/{pattern}"]
        rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
        for row in rows:
            yield row["text"]
    except (OSError, ValueError) as error:
        raise RecipeError(f"{name} could not be read ({error}). {advice}") from error
