"""Trains a scheduler on random flexible job shops, and draws its schedule for one that it never saw."""

from __future__ import annotations

import argparse
import logging
import sys
import warnings
from pathlib import Path

import numpy as np
import ray
import torch
from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn
from tqdm import tqdm

from actiondist_rllib import configure
from scorer import WEIGHTS, Scorer, best_schedule, small_network
from shop import Shop, generate, random_shop, verified_makespan
from shop_chart import draw
from shop_env import ShopEnv, by_rule
from shop_features import SUMMARY_FEATURES
from shop_file import ShopFileError, read_shop

STEPS = {"ppo": 160_000, "dqn": 30_000}

Batch = dict[str, dict[str, Tensor]]  # as far as it is read here: the observation, by its keys, under "obs"


class Scheduler(TorchRLModule, ValueFunctionAPI):
    """With `flatten=False` it gets the observation by its keys, and `configure` applies the mask to its scores."""

    def setup(self) -> None:
        self.scorer = Scorer()
        self.critic = small_network(SUMMARY_FEATURES)

    def _forward(self, batch: Batch, **kwargs: object) -> dict[str, Tensor]:
        return {"action_dist_inputs": self.scorer(batch["obs"]["pairs"])}

    def compute_values(self, batch: Batch, embeddings: Tensor | None = None) -> Tensor:
        return self.critic(batch["obs"]["summary"]).squeeze(-1)


class OnStockNetwork(nn.Module):
    """DQN and the old stack get the scorer as a `logits_fn`. RLlib's network only sets the level of the Q-values."""

    def __init__(self) -> None:
        super().__init__()
        self.scorer = Scorer()

    def forward(self, scores: Tensor, obs: dict[str, Tensor]) -> Tensor:
        return scores.mean(-1, keepdim=True) + self.scorer(obs["pairs"])


def ppo_config(steps: int) -> PPOConfig:
    batch_size = min(max(steps // 16, 256), 4096)  # a short run still gets its share of updates
    config = PPOConfig()
    config.training(lr=3e-3, train_batch_size=batch_size, minibatch_size=256, num_epochs=3)
    config.training(lambda_=0.98, entropy_coeff=0.01, kl_coeff=0.0, vf_clip_param=100.0, grad_clip=1.0)
    config.env_runners(num_envs_per_env_runner=32)
    return config


def dqn_config(steps: int) -> DQNConfig:
    epsilon_schedule = [[0, 1.0], [max(steps // 2, 1), 0.05]]
    config = DQNConfig()
    config.training(lr=1e-3, n_step=3, train_batch_size_per_learner=64, epsilon=epsilon_schedule)
    config.env_runners(num_envs_per_env_runner=4, rollout_fragment_length=3)
    config.reporting(min_time_s_per_iteration=0)
    return config


def make_config(args: argparse.Namespace) -> AlgorithmConfig:
    if args.algorithm == "ppo":
        config = ppo_config(args.steps)
    else:
        config = dqn_config(args.steps)
    config.environment(ShopEnv)
    config.env_runners(num_env_runners=args.env_runners)
    config.training(gamma=1.0)
    config.debugging(seed=args.seed)

    if args.algorithm == "ppo" and args.stack == "new":
        config.training(lr=[[0, 5e-3], [args.steps, 3e-4]])
        config.rl_module(rl_module_spec=RLModuleSpec(Scheduler))
        return configure(config, flatten=False)

    if args.stack == "old":
        config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        config.training(model={"fcnet_hiddens": [32, 32]})
    else:
        config.rl_module(model_config={"fcnet_hiddens": [32], "head_fcnet_hiddens": [32]})
    return configure(config, logits_fn=OnStockNetwork(), feature_keys=["summary"])


def find_scorer(algorithm: Algorithm, stack: str) -> Scorer:
    """The scorer inside the algorithm's network. Training updates it in place."""
    if stack == "new":
        network = algorithm.get_module()
    else:
        network = algorithm.get_policy().model
    return next(module for module in network.modules() if isinstance(module, Scorer))


def share_of_rule(scorer: Scorer) -> float:
    """The greedy makespan over that of the dispatching rule, as a mean over 50 unseen shops."""
    random = np.random.default_rng([1, 2])  # no environment has this seed
    shares = []
    for _ in range(50):
        shop = random_shop(random)
        makespan = verified_makespan(shop, best_schedule(scorer, shop))
        rule_makespan = verified_makespan(shop, by_rule(shop))
        shares.append(makespan / rule_makespan)
    return float(np.mean(shares))


def train(shop: Shop, config: AlgorithmConfig, args: argparse.Namespace) -> None:
    """Trains on random shops, and saves the result. `shop` shows the progress, and has no effect on the training."""
    algorithm = config.build_algo()
    scorer = find_scorer(algorithm, args.stack)
    curve = {}
    steps = 0
    with tqdm(total=args.steps, unit="step") as bar:
        while steps < args.steps:
            result = algorithm.train()
            steps = int(result["num_env_steps_sampled_lifetime"])
            with torch.random.fork_rng():
                curve[steps] = verified_makespan(shop, best_schedule(scorer, shop))
            bar.set_postfix(makespan=curve[steps], **result["actiondist"]["default_policy"], refresh=False)
            bar.update(min(steps, args.steps) - bar.n)

    torch.save(scorer.state_dict(), args.output / WEIGHTS)
    algorithm.save(str(args.output.resolve() / "checkpoint"))
    algorithm.stop()
    report(scorer, shop, curve, args.output)


def report(scorer: Scorer, shop: Shop, curve: dict[int, int], output: Path) -> None:
    """Draws the best of 100 schedules for `shop` with the learning curve, and prints the makespans."""
    rule_makespan = verified_makespan(shop, by_rule(shop))
    greedy_makespan = curve[max(curve)]
    schedule = best_schedule(scorer, shop, samples=100)
    draw(shop, schedule, output / "schedule.png", curve, rule_makespan)

    script = Path(sys.argv[0]).with_name("schedule.py")
    print(f"The network, its checkpoint and schedule.png are in {output}. To schedule your own shops:")
    print(f"    {sys.executable} {script} {output} FILE... --samples 100")
    print(f"On 50 other unseen shops, its makespans are {share_of_rule(scorer):.0%} of the rule's. On this one:")
    print(f"most work remaining: {rule_makespan}")
    print(f"greedy: {greedy_makespan}")
    print("The best of 100 samples is drawn.")
    print(f"makespan: {verified_makespan(shop, schedule)}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instance", nargs="?", type=Path, help="the shop to draw (default: a generated 12 x 12 one)")
    parser.add_argument("--algorithm", choices=STEPS, default="ppo")
    parser.add_argument("--steps", type=int, help=f"the budget in environment steps (default: {STEPS})")
    parser.add_argument("--seed", type=int, default=0, help="seeds the training, not the shop that is drawn")
    parser.add_argument("--stack", choices=["new", "old"], default="new", help="RLlib's API stack")
    parser.add_argument("--env-runners", type=int, default=0, help="remote processes that sample")
    parser.add_argument("--output", type=Path, default=Path("runs/job_shop"))
    return parser


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    if args.steps is None:
        args.steps = STEPS[args.algorithm]
    if args.steps < 1 or args.env_runners < 0:
        parser.error("--steps must be positive, and --env-runners 0 or more")

    try:
        if args.instance:
            shop = read_shop(args.instance)
        else:
            shop = generate()
        config = make_config(args)
        args.output.mkdir(parents=True, exist_ok=True)
    except ShopFileError as error:
        parser.exit(1, f"{args.instance}, {error}\n")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")

    torch.set_num_threads(1)  # the network is too small to gain from more
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    ray.init(num_cpus=args.env_runners + 1, include_dashboard=False, logging_level=logging.ERROR)
    train(shop, config, args)


if __name__ == "__main__":
    main()
