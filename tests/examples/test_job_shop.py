import csv
import itertools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from scorer import Scorer, best_schedule
from shop import Shop, Task, generate, random_shop, verified_makespan
from shop_env import ShopEnv, play
from shop_file import ShopFileError, read_shop
from shop_prices import balance, priced_bound

ROOT = Path(__file__).parents[2]
PUBLIC = ROOT.parent / "shared" / "data" / "fjsp"
TEXT = "2 2\n2 2 0 3 1 5 1 1 2\n1 1 0 4\n"
# Three copies of that shop, each on machines of its own.
TRAP = "6 6\n" + "".join(f"2 2 {m} 3 {m + 1} 5 1 {m + 1} 2\n1 1 {m} 4\n" for m in (0, 2, 4))
JOBS = [[{0: 3, 1: 5}, {1: 2}], [{0: 4}]]


def read(tmp_path, content):
    path = tmp_path / "shop.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_shop(path)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        "2 2 1.33\n2 2 1 3 2 5 1 2 2\n1 1 1 4",
        TEXT.replace("2 2\n", "2 2 1,33\n", 1),
        "\ufeff" + TEXT.replace("\n", " \r\n\r\n").replace(" ", "\t"),
        TEXT.encode("utf-16"),
        "# a comment\n" + TEXT,
    ],
)
def test_files_as_people_have_them(tmp_path, content):
    shop = read(tmp_path, content)
    assert (shop.machines, shop.jobs) == (2, JOBS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: the file is empty"),
        ("jobs machines\n", "line 1: 'jobs' is not a whole number"),
        ("1 2 1 1 0 4\n", "line 1: expected the numbers"),
        ("0 2\n", "line 1: a shop needs"),
        ("2 2\n1 1 0 4\n", "line 2: line 1 promises 2 jobs"),
        ("1 2\n1 1 0 4\n\n1 1 0 4\n", "line 4: line 1 promises 1 jobs"),
        ("1 2\n2 1 0 4 1 1\n", "line 2: the line ends inside operation 2"),
        ("1 2\n1 1 0 4 7\n", "line 2: .* 1 numbers are left"),
        ("1 2\n1 1 0 -4\n", "line 2: '-4'"),
        ("1 2\n1 1 0 1.000\n", "line 2: '1.000'"),
        ("1 2\n1 2 0 4 0 5\n", "line 2: .*none twice"),
        ("1 2\n1 0\n", "line 2: .*at least one machine"),
        ("1 2\n1 1 3 4\n", "line 2: there is no machine 3"),
        ("2 2\n1 1 0 4\n1 1 2 4\n", "line 3: .*count from 1, but line 2 has a machine 0"),
    ],
)
def test_a_broken_file_gets_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(ShopFileError, match=message):
        read(tmp_path, content)


@pytest.mark.skipif(not PUBLIC.exists(), reason="the public instances are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "size", "best_known"), [("k1", (4, 5), 11), ("mk01", (10, 6), 40), ("mt10xy", (10, 12), 905)]
)
def test_public_instances(name, size, best_known):
    shop = read_shop(PUBLIC / f"{name}.txt")
    env = ShopEnv({"shop": shop})
    assert (len(shop.jobs), shop.machines) == size
    assert best_known <= verified_makespan(shop, play(env, lambda obs: env.most_work_remaining())) < 1.5 * best_known


@pytest.mark.parametrize("shop", [generate(), Shop(2, [[{0: 0}, {1: 0}], [{0: 2}]])])
def test_any_legal_play_is_feasible(shop):
    env, random = ShopEnv({"shop": shop}), np.random.default_rng(0)
    assert verified_makespan(shop, play(env, lambda obs: random.choice(np.argwhere(obs["action_mask"])))) > 0
    with pytest.raises(ValueError, match="may not take"):
        env.step(np.argwhere(env.reset()[0]["action_mask"] == 0)[0])
    machine, job = env.most_work_remaining()
    with pytest.raises(ValueError, match="may not take"):  # NumPy would read it as the legal pair
        env.step((machine - shop.machines, job))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ([(0, 0, 0, 0, 3), (0, 1, 1, 3, 5)], "exactly once"),
        ([(0, 0, 0, 0, 3), (0, 1, 1, 3, 5), (1, 0, 1, 5, 9)], "wrong machine"),
        ([(0, 0, 0, 0, 3), (0, 1, 1, 2, 4), (1, 0, 0, 3, 7)], "starts before"),
        ([(0, 0, 0, 0, 3), (0, 1, 1, 3, 5), (1, 0, 0, 2, 6)], "overlap"),
    ],
)
def test_the_feasibility_check(schedule, message):
    with pytest.raises(ValueError, match=message):
        verified_makespan(Shop(2, JOBS), [Task(*task) for task in schedule])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--stack", "old", "--env-runners", "1"], ["--algorithm", "dqn"]])
def test_the_command(tmp_path, flags):
    (tmp_path / "shop.txt").write_text(TRAP)
    steps = "4000" if "dqn" in flags else "8000"
    command = [sys.executable, ROOT / "examples/job_shop/train.py", "shop.txt", "--steps", steps, "--output", "out"]
    output = subprocess.check_output([*command, *flags], cwd=tmp_path, text=True)
    # One wrong choice in any of the copies gives 9.
    assert re.findall(r"^makespan: (\d+)$", output, re.MULTILINE) == ["7"]
    # Untrained networks get anything from 99 to 124, and these runs about 100. So this detects training that goes the
    # wrong way, though not always its absence.
    assert int(re.findall(r"(\d+)% of the rule's", output)[0]) < 110
    assert (tmp_path / "out/schedule.png").exists()
    assert any((tmp_path / "out/checkpoint").iterdir())
    if not flags:
        assert_schedules_files(tmp_path)


NO_RAY = """
import runpy, sys
sys.modules["ray"] = None
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module("schedule", run_name="__main__")
"""


def assert_schedules_files(folder):
    large = generate(machines=14, jobs=20, operations=4)
    jobs = [
        [len(job), *[n for op in job for n in (len(op), *np.add([*op.items()], [1, 0]).flat)]] for job in large.jobs
    ]
    (folder / "large.fjs").write_text("20 14 1.9\n" + "\n".join(" ".join(map(str, job)) for job in jobs))
    (folder / "broken.txt").write_text("2 2\n")
    command = [sys.executable, "-c", NO_RAY, ROOT / "examples/job_shop", "out", "shop.txt", "broken.txt", "large.fjs"]
    result = subprocess.run(
        [*command, "--samples", "100", "--output", "plans"], cwd=folder, text=True, capture_output=True
    )
    assert (result.returncode, result.stderr.split(":")[0]) == (1, "broken.txt, line 1")
    first, second = (int(re.fullmatch(r".* makespan: (\d+)", line)[1]) for line in result.stdout.splitlines())
    rows = list(csv.DictReader((folder / "plans/large.fjs.csv").read_text().splitlines()))
    tasks = [Task(**{key: int(value) - (key == "machine") for key, value in row.items()}) for row in rows]
    assert (first, second) == (7, verified_makespan(large, tasks))
    assert (folder / "plans/large.fjs.png").exists()


def test_padding_changes_nothing_and_the_rewards_add_up():
    padded, random, scorer = ShopEnv({}), np.random.default_rng(3), Scorer()
    (obs, _), shop = padded.reset(seed=3), random_shop(random)
    total, done, bound = 0.0, False, padded.state.bound
    while not done:
        scores = scorer(torch.tensor(obs["pairs"])).where(torch.tensor(obs["action_mask"]).flatten() > 0, -torch.inf)
        obs, reward, done, _, _ = padded.step(divmod(scores.argmax().item(), 15))
        assert padded.observation_space.contains(obs)
        total += reward
    assert padded.schedule == best_schedule(scorer, shop)
    assert bound - total * padded.state.unit == pytest.approx(verified_makespan(shop, padded.schedule))


def test_a_slow_machine_is_cheap():
    durations, free, prices = np.array([[1.0, 3.0]] * 12), np.zeros(2), np.ones(2)
    for _ in range(100):
        prices, load = balance(prices, durations, free, unit=1.0)
    # At best nine operations go to the first machine and three to the second. Equal prices would prove only 6.
    assert load == pytest.approx([9, 9], abs=0.01)
    assert prices[1] < prices[0]
    assert 8 < priced_bound(prices, durations, free) <= 9


@pytest.mark.parametrize("seed", range(10))
def test_no_assignment_beats_the_priced_bound(seed):
    random = np.random.default_rng(seed)
    durations, free, prices = random.integers(0, 9, (5, 3)).astype(float), random.integers(0, 5, 3), np.ones(3)
    durations[range(5), random.integers(0, 3, 5)] = np.inf
    assignments = itertools.product(range(3), repeat=5)
    best = min((free + np.bincount(each, durations[range(5), each], 3)).max() for each in assignments)
    for _ in range(30):
        prices, _ = balance(prices, durations, free, unit=1.0)
        assert priced_bound(prices, durations, free) <= best + 1e-9
