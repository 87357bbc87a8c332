"""The package on a torch that lacks the private names which it uses."""

import re
import subprocess
import sys
from pathlib import Path

import actiondist

# The names are gone while actiondist is imported, and come back afterwards because torch itself needs them.
PROGRAM = """
import functools, math, torch

removed = []
for path in PATHS:
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, torch)
    if hasattr(owner, name):
        removed.append((owner, name, getattr(owner, name)))
        delattr(owner, name)
from actiondist import LegalIndices, MaskedCategorical
for owner, name, value in removed:
    setattr(owner, name, value)

def entropy(scores, mask):
    return MaskedCategorical(scores, mask).entropy()

class Entropy(torch.nn.Module):
    def forward(self, scores, mask):
        return entropy(scores, mask)

scores = torch.zeros(300, 144, requires_grad=True)
mask = (torch.arange(144) < 2).repeat(300, 1)
expected = torch.full((300,), math.log(2))
exported = torch.export.export(Entropy(), (scores, ~mask), strict=False).module()
functions = [entropy, torch.vmap(entropy), exported]
if hasattr(torch.jit, "trace"):  # which the newest torch has dropped
    functions.append(torch.jit.trace(entropy, (scores.detach(), ~mask)))
for function in functions:
    torch.testing.assert_close(function(scores, mask), expected)
torch.testing.assert_close(entropy(scores, LegalIndices([0, 1])), expected)
(gradient,) = torch.autograd.grad(entropy(scores, mask).sum(), scores)
torch.testing.assert_close(gradient, torch.zeros_like(scores))
try:
    entropy(scores, mask & False)
except ValueError as error:
    print(error)
"""
PACKAGE = Path(actiondist.__file__).parent


def test_it_imports_computes_and_checks_without_them():
    paths = re.findall(r'_find\("(.+?)"\)', (PACKAGE / "_torch_private.py").read_text())
    assert len(paths) >= 6
    program = PROGRAM.replace("PATHS", repr([*paths, "autograd.forward_ad._current_level"]))
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.startswith("No legal action in row 0"), result.stderr[-3000:]


def test_no_other_module_names_one():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|\bforward_ad\._")
    modules = [path for path in PACKAGE.rglob("*.py") if path.name != "_torch_private.py"]
    assert [path.name for path in modules if private.search(path.read_text())] == []
