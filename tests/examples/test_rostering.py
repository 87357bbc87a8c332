import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from roster import anneal, prepare_nurses
from roster_check import broken_rules, verified_penalty
from roster_file import RosterFileError, read_instance

SCRIPT = Path(__file__).parents[2] / "examples" / "rostering" / "roster.py"
TEXT = """\
# Two nurses for a week
SECTION_HORIZON
7
SECTION_SHIFTS
E,480,
L,360,E
SECTION_STAFF
Ann,E=7|L=2,2160,1440,3,2,2,1
Bo,E=3|L=7,2400,1080,4,2,1,0
SECTION_DAYS_OFF
Ann,2
SECTION_SHIFT_ON_REQUESTS
Ann,0,L,3
SECTION_SHIFT_OFF_REQUESTS
Bo,1,E,2
SECTION_COVER
""" + "".join(f"{day},E,1,100,1\n{day},L,{day % 2},50,1\n" for day in range(7))


def read(tmp_path, text=TEXT):
    path = tmp_path / "ward.txt"
    path.write_bytes(text.encode())
    return read_instance(path)


def legal_weeks(instance, nurse):
    weeks = map(list, itertools.product([None, "E", "L"], repeat=7))
    return [week for week in weeks if not any(broken_rules(instance, nurse, week))]


def test_the_heads_allow_what_the_checker_does(tmp_path):
    instance = read(tmp_path)
    actions = torch.tensor(list(itertools.product(range(3), repeat=7)))
    for name, nurse in zip(instance.contracts, prepare_nurses(instance), strict=True):
        allowed = actions[nurse.head(torch.zeros(21), nurse.flags).log_prob(actions).isfinite()]
        assert [[(None, "E", "L")[value] for value in week] for week in allowed] == legal_weeks(instance, name)


def test_the_penalty_of_a_roster_worked_out_on_paper(tmp_path):
    roster = {"Ann": ["E", "E", None, None, "E", "L", None], "Bo": [None, "E", "E", "L", None, None, None]}
    # Both requests fail, day 1 has an early shift too many and no late one, and days 3, 5 and 6 have no early one.
    assert verified_penalty(read(tmp_path), roster) == 3 + 2 + 1 + 50 + 300
    roster["Bo"][4] = "E"
    with pytest.raises(ValueError, match="Bo breaks the rule on successions"):
        verified_penalty(read(tmp_path), roster)


def test_annealing_finds_the_optimum(tmp_path):
    instance = read(tmp_path)
    rosters = itertools.product(legal_weeks(instance, "Ann"), legal_weeks(instance, "Bo"))
    optimum = min(verified_penalty(instance, {"Ann": ann, "Bo": bo}) for ann, bo in rosters)
    assert verified_penalty(instance, anneal(instance, prepare_nurses(instance), chains=16, sweeps=30)) == optimum


def test_a_file_from_windows(tmp_path):
    assert read(tmp_path, "\ufeff" + TEXT.replace("\n", "\r\n")) == read(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n7\n", "\nseven\n", "line 3: 'seven' is not a whole number"),
        ("L,360,E", "L,360,X", "line 6: there is no shift 'X'"),
        ("3,2,2,1", "3,2,2", "line 8: .* 8 fields, not 7"),
        ("Bo,E=3", "Ann,E=3", "line 9: 'Ann' is given twice"),
        ("Ann,2\n", "Ann,7\n", "line 11: 7 is not from 0 to 6"),
        ("6,L,0,50,1\n", "", "line 29: .* day 6, shift 'L'"),
        (TEXT, "", "line 1: the file ends"),
    ],
)
def test_a_faulty_file_gives_its_line(tmp_path, old, new, message):
    with pytest.raises(RosterFileError, match=message):
        read(tmp_path, TEXT.replace(old, new))


def test_an_impossible_contract_names_the_nurse(tmp_path):
    with pytest.raises(ValueError, match=r"nurse Ann.*'minutes'"):
        prepare_nurses(read(tmp_path, TEXT.replace("2160,1440", "3360,3360")))


def test_the_script(tmp_path):
    (tmp_path / "ward.txt").write_text(TEXT)
    command = [sys.executable, SCRIPT, "ward.txt", "--sweeps", "3"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "no hard rule is broken" in result.stdout
    assert (tmp_path / "roster.png").read_bytes().startswith(b"\x89PNG")
