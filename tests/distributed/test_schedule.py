"""Owners, buckets, and the order in which their transfers overlap."""

from rgkernels.distributed.schedule import assign, in_rounds, overlap


def test_owners_are_balanced_by_cost():
    loads = [3, 0, 0]
    assert assign([1, 5, 2, 4, 3], loads) == [1, 1, 2, 2, 0]
    assert loads == [6, 6, 6]


def test_a_round_holds_one_bounded_bucket_of_each_rank():
    sizes, owners = [4, 25, 5, 6, 3, 2], [0, 0, 0, 0, 2, 2]
    rounds = list(in_rounds(sizes, owners, 3, int, 10))
    assert rounds == [([25], [], [3, 2]), ([6], [], []), ([5, 4], [], [])]


def test_a_bucket_is_awaited_only_after_the_next_ones_arithmetic():
    events = []

    def job(name):
        events.append(f"send {name}")
        yield
        events.append(f"await {name}")

    overlap(map(job, "abc"))
    assert events == ["send a", "send b", "await a", "send c", "await b", "await c"]
