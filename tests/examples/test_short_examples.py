import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


# Random play earns about -36, 7, 2.5, 1.7 and 1.7.
@pytest.mark.parametrize(
    ("command", "goal"),
    [
        pytest.param("ordinal_actions.py", -15, marks=pytest.mark.slow),
        pytest.param("forced_action.py", 14, marks=pytest.mark.slow),
        ("ppo_plain_torch.py masked --steps 30000", 4.5),
        pytest.param("ppo_plain_torch.py joint --steps 30000", 2.5, marks=pytest.mark.slow),
        pytest.param("ppo_plain_torch.py autoregressive --steps 30000", 2.5, marks=pytest.mark.slow),
    ],
)
def test_learns(command, goal):
    output = subprocess.check_output([sys.executable, *command.split()], cwd=EXAMPLES, text=True)
    assert float(re.findall(r"return:? +(\S+)", output)[-1]) > goal


def test_the_readmes_picture(tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLES / "pairs_picture.py", tmp_path / "pairs.png"], text=True)
    assert re.findall(r"(\d+)%", output) == ["60", "0"]
    assert (tmp_path / "pairs.png").stat().st_size


@pytest.mark.slow
def test_the_pictures_in_the_recipes(tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLES / "recipe_pictures.py", tmp_path], text=True)
    day_by_day, constrained, softmax, simplex = map(int, re.findall(r"(\d+)%", output))
    assert (constrained, simplex) == (0, 0)
    assert min(day_by_day, softmax) > 50  # the recipes say "most"
    assert sorted(path.stem for path in tmp_path.glob("*.png")) == ["constraints", "matching", "shares"]


def test_every_example_is_run():
    runners = Path(__file__).read_text() + (EXAMPLES.parent / "Makefile").read_text()
    assert [path.stem for path in EXAMPLES.glob("*.py") if path.stem not in runners] == []
