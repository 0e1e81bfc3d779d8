from array import array
from dataclasses import replace
from itertools import accumulate, pairwise

import pandas as pd
import pytest
import torch

from benchmarks.recipes.catalog import RECIPES
from benchmarks.recipes.config import RecipeError
from benchmarks.recipes.data import Source, load_data
from benchmarks.recipes.data.documents import folder_documents, read_text
from benchmarks.recipes.data.rows import BestFitSampler, Tokens, WindowSampler
from benchmarks.recipes.data.text import fill_split
from tests.recipes.small import documents, small_runs

PROSE = (
    "Le garçon a dégusté une crème brûlée près de la fenêtre, à côté du théâtre.\n\n"
    "Après le déjeuner, l'été lui a semblé très agréable, et il est allé à l'école."
)


def test_the_rest_of_the_document_that_fills_a_split_is_dropped():
    stream = (array("H", [i] * 4) for i in range(9))
    first, second = fill_split(stream, 6), fill_split(stream, 8)
    assert (first.ids.tolist(), first.edges) == ([0, 0, 0, 0, 1, 1], [0, 4, 6])
    assert second.ids.tolist() == [2] * 4 + [3] * 4
    assert next(stream)[0] == 4


@pytest.mark.parametrize(
    ("recipe", "name", "folder", "boundary"),
    [("nanogpt", "fineweb-edu", "sample/10BT", -1), ("nanochat", "climbmix", "", 0)],
)
def test_a_corpus_gives_exact_splits_that_share_no_document(
    tmp_path, recipe, name, folder, boundary
):
    (copy := tmp_path / name / folder).mkdir(parents=True)
    for shard in range(2):
        pd.DataFrame({"text": documents()[shard::2]}).to_parquet(copy / f"{shard}.parquet")
    settings = small_runs(recipe, dataset=name, train_tokens=700, held_out_tokens=100)[0].settings
    data = load_data(settings, Source(tmp_path))
    assert [data.description[split] for split in ("train", "val", "test")] == [700, 100, 100]
    whole = [
        ids[start:end].tolist()
        for ids, edges in data.splits.values()
        for start, end in pairwise(edges[:-1])
    ]
    assert len(set(map(tuple, whole))) == len(whole) > 20
    assert all(each[boundary] == 0 and each.count(0) == 1 for each in whole)
    with pytest.raises(RecipeError, match=r"leaves the train split .* needs 9,000"):
        load_data(replace(settings, train_tokens=9000), Source(tmp_path))


@pytest.mark.parametrize("in_a_folder", [False, True])
def test_a_trained_tokenizer_never_sees_a_held_out_document(tmp_path, in_a_folder):
    def splits(texts):
        for i, text in enumerate(texts):
            (tmp_path / f"{i:02}.txt").write_text(text)
        pd.DataFrame({"text": texts}).to_parquet(tmp_path / "climbmix" / "0.parquet")
        return load_data(settings, Source(tmp_path, text_folder=folder)).splits

    (tmp_path / "climbmix").mkdir()
    folder, texts = tmp_path if in_a_folder else None, documents()
    (run,) = small_runs("nanochat", dataset="climbmix", train_tokens=500, held_out_tokens=40)
    settings = run.settings
    before = splits(texts)
    first = folder_documents(tmp_path)[0] if in_a_folder else texts[0]
    texts[texts.index(first)] = " ".join("zq" * 50 for _ in first.split())
    after = splits(texts)
    assert after["val"].ids.tolist() != before["val"].ids.tolist()
    assert after["train"].ids.tolist() == before["train"].ids.tolist()


@pytest.mark.parametrize("recipe", ["nanogpt", "nanochat"])
def test_a_missing_corpus_says_how_to_get_it(tmp_path, recipe):
    settings = RECIPES[recipe].settings({"tokenizer": None})
    with pytest.raises(RecipeError, match=r"--download.*hf download.*--dataset FOLDER"):
        load_data(settings, Source(tmp_path))


def test_windows_reach_every_offset_and_predict_the_next_token():
    inputs, targets = WindowSampler(Tokens(torch.arange(8), [0, 8]), 4, seed=0).draw(50)
    assert set(inputs[:, 0].tolist()) == {0, 1, 2, 3}
    assert torch.equal(targets, inputs + 1)


def test_best_fit_takes_the_longest_that_fits_and_crops_only_when_none_does():
    lengths = [3, 7, 12, 20]
    ids = torch.cat([100 * length + torch.arange(length) for length in lengths])
    edges = [0, *accumulate(lengths)]
    sampler = BestFitSampler(Tokens(ids, edges), context=9, seed=0)
    assert sampler.row().tolist() == [*range(700, 707), *range(300, 303)]
    only_long = BestFitSampler(Tokens(ids, edges[2:]), context=9, seed=0)
    assert only_long.row().tolist() == list(range(1200, 1210))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(PROSE + "\n", encoding, newline=newline)
    assert read_text(tmp_path / "a.txt") == PROSE


@pytest.mark.parametrize(
    "text",
    [
        "Tags: +Projects +Shopping",
        "+/v8- is how UTF-7 begins",
        "\x1b[31mfailed\x1b[0m",
        "\x1b[32mréussi\x1b[0m",
        "a ~{VPND~} b \x1b$B$3$s\x1b(B",
        "%PDF-1.4 is how a PDF begins",
        '<meta charset="windows-1252"> café',
        "# coding: cp037\nplain",
        "é",
    ],
)
def test_utf8_is_read_as_written_whatever_it_resembles(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        ((PROSE + "é").encode()[:-1], "ends in the middle"),
        ("The price was 5 €".encode()[:-1], "ends in the middle"),
        ("I like it 😀".encode("utf-8-sig")[:-2], "ends in the middle"),
        (PROSE.encode("utf-16")[:-1], "is not text"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "is not text"),
    ],
    ids=["accents", "only ASCII before", "after a BOM", "UTF-16", "a picture"],
)
def test_a_file_that_is_cut_short_or_is_not_text_is_named(tmp_path, raw, cause):
    (tmp_path / "whole.txt").write_text("whole")
    (tmp_path / "other.txt").write_bytes(raw)
    with pytest.raises(RecipeError, match=rf"other\.txt {cause}"):
        folder_documents(tmp_path)


def test_a_folder_gives_each_visible_text_once(tmp_path):
    files = {"a.txt": "one", "deep/er/B.TXT": "two", "c.md": "three", "a copy.txt": "one"}
    files |= {"empty.txt": "", "._a.txt": "junk", ".git/d.txt": "junk", "e.png": "junk"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(folder_documents(tmp_path)) == ["one", "three", "two"]


def test_a_folder_that_cannot_be_split_says_why(tmp_path):
    settings, source = small_runs("nanogpt")[0].settings, Source(text_folder=tmp_path)
    with pytest.raises(RecipeError, match="holds no text"):
        load_data(settings, source)
    (tmp_path / "book.txt").write_text(" ".join(documents()))
    with pytest.raises(RecipeError, match="share no document"):
        load_data(settings, source)


@pytest.mark.slow
def test_nanogpt_uses_gpt2s_tokens(machine):
    settings = RECIPES["nanogpt"].settings({"dataset": "folder:texts", "context": 16})
    ids, edges = load_data(settings, machine.source).splits["train"]
    assert {int(ids[end - 1]) for end in edges[1:]} == {50_256}
    assert 262 in ids.tolist()  # " the"
