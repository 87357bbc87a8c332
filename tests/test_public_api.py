"""Whatever is public can never be taken back.

released_api.txt is frozen: it grows at a release, and nothing in it changes. public_api.txt is today's list, so that
no name becomes public by accident. To add to it: python -m tests.test_public_api > tests/public_api.txt
"""

import ast
import graphlib
import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from torch.distributions import Distribution

import actiondist
import actiondist_gym
from actiondist_rllib import configure
from tests.envs import Pairs
from tests.rllib.helpers import lone_module, module_logits, observations, quick
from tests.stored.programs import Dial

HERE = Path(__file__).parent
PACKAGES = [
    "actiondist",
    "actiondist.authoring",
    "actiondist.constraints",
    "actiondist.testing",
    "actiondist_gym",
    "actiondist_rllib",
    "actiondist_sb3",
]


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def public_api():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            thing = getattr(package, name)
            if not inspect.isclass(thing) and not inspect.isfunction(thing):  # a type alias
                yield f"{package.__name__}.{name}"
                continue
            if not inspect.isclass(thing):
                yield f"{package.__name__}.{name}{signature(thing)}"
                continue
            own_arguments = getattr(thing.__init__, "__module__", "").startswith("actiondist")
            arguments = re.sub(r"^\(self(, )?", "(", signature(thing.__init__)) if own_arguments else "()"
            yield f"{package.__name__}.{name}{arguments}"
            ours = [base for base in thing.__mro__ if base.__module__.startswith("actiondist")]
            for member in sorted({member for base in ours for member in vars(base) if not member.startswith("_")}):
                value = getattr(thing, member)
                if callable(value) or isinstance(value, property):
                    yield f"    .{member}{signature(value) if callable(value) else ''}"


def entries(lines):
    """From each full name to its positional parameters and its keyword-only ones."""
    found = {}
    for line in lines:
        name, _, arguments = line.strip().partition("(")
        owner = owner if line.startswith(" ") else name  # noqa: F821
        positional, _, keywords = arguments.removesuffix(")").partition("*, ")
        found[name if name == owner else owner + name] = (positional.strip(", "), set(keywords.split(", ")) - {""})
    return found


def test_no_name_is_public_by_accident():
    assert list(public_api()) == (HERE / "public_api.txt").read_text().splitlines()


def test_the_released_names_and_signatures_are_a_subset():
    today = entries(public_api())
    for name, (positional, keywords) in entries((HERE / "released_api.txt").read_text().splitlines()).items():
        assert today[name][0] == positional, name
        assert keywords <= today[name][1], name
        assert all("=" in added for added in today[name][1] - keywords), name


def test_the_released_attributes():
    composite = actiondist.CompositeHead({"a": actiondist.CategoricalHead(2), "b": actiondist.GaussianHead(3)})
    policy = composite(torch.zeros(8))
    assert (composite.param_size, list(policy.parts), policy.logits.shape) == (8, ["a", "b"], (8,))
    assert isinstance(policy.parts["b"], torch.distributions.Independent)
    shifted = actiondist_gym.head_for(spaces.MultiDiscrete([2, 3], start=[1, 1]))
    for head in (
        actiondist.MultiCategoricalHead([2, 3]),
        actiondist.JointHead([2, 3]),
        actiondist.UnimodalHead([2, 3]),
    ):
        assert head.nvec == head(torch.zeros(head.param_size)).nvec == shifted.nvec == (2, 3)
    assert actiondist_gym.BinActions(Dial(), [2, 3]).bins.nvec == (2, 3)
    assert (actiondist.Temperature(2.0).t, actiondist.Bias(3.0).b) == (2.0, 3.0)


def test_the_methods_of_what_load_policy_gives():
    methods = {
        name: signature(method)
        for name, method in vars(actiondist_gym.LoadedPolicy).items()
        if not name.startswith("_")
    }
    assert methods == {
        "act": "(self, obs, *, greedy=True)",
        "distribution": "(self, obs)",
        "scores": "(self, obs)",
        "reset": "(self)",
        "export_onnx": "(self, path)",
    }


def test_what_a_users_rl_module_may_read():
    module, seen = lone_module(configure(quick()), Pairs()), []
    module.encoder.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    module_logits(module, observations(Pairs()))
    assert module.decoder.head.param_size == 12
    assert seen[0]["full_obs"].keys() == {"features", "action_mask"}


def imports(package):
    for path in Path(importlib.import_module(package).__file__).parent.rglob("*.py"):
        yield from imports_in(ast.parse(path.read_text()))


def imports_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


@pytest.mark.parametrize("adapter", ["actiondist_rllib", "actiondist_sb3"])
def test_a_framework_adapter_imports_only_public_names(adapter):
    ours = [(m, name) for m, name in imports(adapter) if m.startswith("actiondist") and m.split(".")[0] != adapter]
    assert ours
    for module, name in ours:
        assert module in ("actiondist", "actiondist.authoring", "actiondist_gym"), module
        assert name in importlib.import_module(module).__all__, name


@pytest.mark.parametrize(
    "own_modules",
    [
        ("heads._ranking", "distributions._ranking"),
        ("heads._bounded", "distributions._truncated"),
        ("heads._matching", "distributions._matching", "distributions._belief_propagation"),
        ("heads._simplex", "heads._simplex_gaussian", "distributions._simplex", "distributions._capped_simplex"),
    ],
    ids=lambda own_modules: own_modules[0],
)
def test_a_built_in_head_and_its_distribution_need_only_public_names(own_modules):
    own_modules = [f"actiondist.{module}" for module in own_modules]
    for module in own_modules:
        tree = ast.parse(inspect.getsource(importlib.import_module(module)))
        for source, name in imports_in(tree):
            if source.startswith("actiondist") and source not in own_modules:
                assert source in ("actiondist", "actiondist.authoring"), source
                assert name in importlib.import_module(source).__all__, name
        assert names_in(tree) & private_members_of(actiondist.Head, actiondist.ActionDistribution) == set()


def names_in(tree):
    """Every name that the code defines or uses, as a variable, a function or an attribute."""
    return {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "name", "attr")}


def private_members_of(*classes):
    ours = [base for cls in classes for base in cls.__mro__ if base.__module__.startswith("actiondist")]
    return {name for base in ours for name in vars(base) if name.startswith("_") and not name.endswith("__")}


def test_the_gym_adapter_imports_no_private_class_of_a_head_or_a_distribution():
    for module, name in imports("actiondist_gym"):
        if module.startswith("actiondist.") and name not in actiondist.__all__:
            thing = getattr(importlib.import_module(module), name)
            assert not (inspect.isclass(thing) and issubclass(thing, (actiondist.Head, Distribution))), name


@pytest.mark.parametrize(
    ("package", "allowed"),
    [("actiondist", {"torch", "numpy"}), ("actiondist_gym", {"torch", "numpy", "gymnasium", "onnx_ir", "actiondist"})],
)
def test_imports_run_one_way(package, allowed):
    assert {module.split(".")[0] for module, _ in imports(package)} - sys.stdlib_module_names == allowed | {package}


@pytest.mark.parametrize("package", ["actiondist_gym", "actiondist_rllib", "actiondist_sb3"])
def test_an_adapter_has_no_import_cycle(package):
    root = Path(importlib.import_module(package).__file__).parent
    modules = {".".join(path.relative_to(root.parent).with_suffix("").parts): path for path in root.rglob("*.py")}
    graph = {}
    for module, path in modules.items():
        found = list(imports_in(ast.parse(path.read_text())))
        graph[module] = modules.keys() & {each for source, name in found for each in (source, f"{source}.{name}")}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == modules.keys()


if __name__ == "__main__":
    print(*public_api(), sep="\n")
