import psutil

from strata_cli.bench.subjects import Outcome
from strata_cli.bench.workloads import workloads


def test_the_busy_workloads_run_beside_a_program_that_ends_with_them():
    before, beside = set(psutil.Process().children()), []

    class Watcher:
        def complete(self, _prompt, tokens, _seed):
            beside.append(set(psutil.Process().children()) - before)
            return Outcome(tokens)

    busy = [workload for workload in workloads(256) if workload.name.startswith("busy")]
    assert [workload.run(Watcher(), 1) > 0 for workload in busy] == [True, True]
    assert all(beside) and set(psutil.Process().children()) <= before
