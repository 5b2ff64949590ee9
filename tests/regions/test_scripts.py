"""Generated scripts observe in regions what they do eagerly. `python -m scripts` runs more."""

from scripts.checking import check_outlined, check_replayed, way_for
from scripts.writer import write


def test_scripts_whose_regions_run_as_plain_calls():
    runs = [check_outlined(write(seed), way_for(seed)) for seed in range(300)]
    assert sum(map(bool, runs)) >= 0.95 * len(runs)


def test_scripts_whose_regions_replay():
    scripts = [write(seed) for seed in range(300, 350)]
    replayed = [script.is_wrapped for script in scripts if check_replayed(script)]
    assert min(replayed.count(True), replayed.count(False)) >= 12
