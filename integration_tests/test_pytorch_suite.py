"""PyTorch's own tests of collectives, as shipped in its wheel, on the backend."""

import json
from collections import Counter

import pytest

from integration_tests.processes import run_ranks

EXCLUDED = {}


@pytest.mark.timeout(3600)
def test_the_collective_cases_pass(tmp_path, capsys):
    run_ranks(3, tmp_path, "-m", "integration_tests.pytorch_job", tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    failures = {n: why for rank in ranks for n, (status, why) in rank.items() if status == "failed"}
    assert failures.keys() == EXCLUDED.keys(), "\n".join(f"{n}: {t}" for n, t in failures.items())

    tally = Counter(
        max(tuple(r[name]) for r in ranks) for name in ranks[0].keys() - failures.keys()
    )
    with capsys.disabled():
        print(f"\n{len(ranks[0])} cases, {len(failures)} excluded")
        for (status, detail), count in sorted(tally.items()):
            print(f"{count:4} {status} {detail}")
    assert tally["passed", "kernels"] > 0
