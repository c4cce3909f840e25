from functools import partial

from benchmarks.harness import Comparison, Side, compare_sides


def job(directory, quick, name):
    with (directory / "order").open("a") as log:
        yield 0
        log.write(name)
        yield 1
        log.write(".")


def test_sides_alternate_and_clean_up(tmp_path):
    ours, peer, absent = (partial(job, name=name) for name in "abc")
    peers = Side("peer", peer, goal=1e12), Side("absent", absent, available=False)
    table = compare_sides(Comparison("Work", "job", Side("ours", ours), peers), tmp_path, 2, True)
    assert (tmp_path / "order").read_text() == "a.b.a.b."
    assert "missed" in table
    assert "absent" not in table
