"""PettingZoo environments with the mask in each agent's info. They raise on an illegal action."""

from pettingzoo import ParallelEnv
from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils import BaseWrapper

from tests.envs import Elsewhere


class TicTacToeInfos(BaseWrapper):
    """Shaped like OpenSpiel's games through shimmy."""

    def __init__(self):
        super().__init__(tictactoe_v3.raw_env())

    def observation_space(self, agent):
        return self.env.observation_space(agent)["observation"]

    def observe(self, agent):
        return self.env.observe(agent)["observation"]

    @property
    def infos(self):
        return {agent: {"action_mask": self.env.observe(agent)["action_mask"]} for agent in self.env.agents}


class ParallelInfos(ParallelEnv):
    metadata, possible_agents, render_mode = {}, ["a", "b"], None

    def __init__(self):
        self.games = {agent: Elsewhere({"place": "action_mask"}) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.games[agent].observation_space

    def action_space(self, agent):
        return self.games[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.games)
        return self._by_field({agent: game.reset() for agent, game in self.games.items()})

    def step(self, actions):
        result = self._by_field({agent: self.games[agent].step(action) for agent, action in actions.items()})
        self.agents = [agent for agent, done in result[2].items() if not done]
        return result

    def _by_field(self, steps):
        return tuple(dict(zip(steps, field, strict=True)) for field in zip(*steps.values(), strict=True))
