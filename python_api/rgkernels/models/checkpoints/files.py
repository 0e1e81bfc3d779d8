"""Which files hold the model that a path or a name on the Hugging Face Hub stands for."""

import json
import re
from pathlib import Path

from rgkernels.models.checkpoints.stored import UnreadableFileError

# A Hugging Face folder's weights, in order of preference: each format's index and its files.
_FORMATS = (
    ("*.safetensors.index.json", "*.safetensors"),
    ("*.bin.index.json", "*model.bin", "*model-*-of-*.bin"),
)
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\.\w+)")
_HUB_NAME = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>.+))?")
_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".tar", ".json", ".gguf", ".onnx")


def local_path(source: str | Path) -> Path:
    """The file or folder, downloaded first if `source` can only be a name on the Hub."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    name = _HUB_NAME.fullmatch(str(source))
    in_a_folder = len(path.parts) > 1 and path.parent.exists()
    if not name or in_a_folder or path.suffix in _FILE_SUFFIXES:
        raise FileNotFoundError(f"No such file or folder: {source}")
    return _download(name["repository"], name["revision"])


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    for patterns in _FORMATS:
        try:
            folder = snapshot_download(
                repository, revision=revision, allow_patterns=[*patterns], ignore_patterns=["*/*"]
            )
        except Exception as error:  # each version of the client has its own errors
            raise FileNotFoundError(
                f"No such file or folder: {repository}. Nor did the Hugging Face Hub give a model "
                f"of that name ({type(error).__name__}: {first_line(error)})"
            ) from error
        if _matching(Path(folder), patterns):
            return Path(folder)
    raise ValueError(f"{repository} has no safetensors or PyTorch weights in its top folder")


def has_weights(folder: Path) -> bool:
    return any(_matching(folder, patterns) for patterns in _FORMATS)


def weight_files(path: Path) -> tuple[list[Path], list[str]]:
    """The files to read, and a sentence on any weights beside them that are not read."""
    if path.is_dir():
        return _in_folder(path)
    if path.name.endswith(".index.json"):
        return _indexed(path), []
    if len(shards := _all_shards(path)) > 1:
        return [path], [f"{path} is one of {len(shards)} shards: name its folder to read them all."]
    return [path], []


def _in_folder(folder: Path) -> tuple[list[Path], list[str]]:
    for index_pattern, *patterns in _FORMATS:
        indexes, found = _matching(folder, [index_pattern]), _matching(folder, patterns)
        if len(indexes) > 1:
            raise ValueError(f"{folder} holds several models, {listed(indexes)}: name one")
        if indexes:
            files = _indexed(indexes[0])
            others = [file for file in found if file not in files]
            return files, [f"Read {indexes[0].name}, and not {listed(others)}."] * bool(others)
        if found:
            return _present({shard for file in found for shard in _all_shards(file)}), []
    raise ValueError(f"the folder {folder} has no Hugging Face weights: name a file")


def _matching(folder: Path, patterns: tuple[str, ...] | list[str]) -> list[Path]:
    """Hidden files are no weights: macOS leaves a `._` file beside each one that it copies."""
    files = {file for pattern in patterns for file in folder.glob(pattern)}
    return sorted(file for file in files if not file.name.startswith("."))


def _indexed(index: Path) -> list[Path]:
    read_head(index)
    try:
        shards = json.loads(index.read_bytes())["weight_map"].values()
        files = {index.parent / shard for shard in shards}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableFileError(f"{index} is not a shard index with a weight_map") from error
    return _present(files)


def _all_shards(file: Path) -> list[Path]:
    """The files that a name such as model-00001-of-00002.safetensors implies."""
    if not (match := _SHARD.fullmatch(file.name)):
        return [file]
    stem, number, rest, count = match.groups()

    def shard(at: int) -> Path:
        return file.with_name(f"{stem}{at:0{len(number)}}{rest}")

    if int(number) == 0 or shard(0).exists():  # gpt-oss counts from 0, and may go up to the count
        last = [shard(int(count))] * shard(int(count)).exists()
        return [*map(shard, range(int(count))), *last]
    return list(map(shard, range(1, int(count) + 1)))


def _present(files: set[Path]) -> list[Path]:
    if missing := sorted(file for file in files if not file.exists()):
        share = f"{len(missing)} of its {len(files)}"
        raise FileNotFoundError(f"{missing[0].parent} lacks {share} shards: {listed(missing)}")
    return sorted(files)


def read_head(file: Path) -> bytes:
    """The first bytes of a file, which must be more than a pointer to its contents."""
    with file.open("rb") as stream:
        head = stream.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise UnreadableFileError(f"{file} is only a Git LFS pointer: run `git lfs pull` beside it")
    return head


def listed(files: list[Path]) -> str:
    return ", ".join(file.name for file in files[:4]) + ", ..." * (len(files) > 4)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
