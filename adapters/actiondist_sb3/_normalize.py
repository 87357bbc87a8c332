"""Keeping VecNormalize away from the mask."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

from actiondist_gym import Decoder
from actiondist_sb3._vec_mask import FEATURES_KEY, MASK_KEY, VecMaskInObservation

Observations = dict[str, NDArray[Any]]


class NormalizeBeneathMask:
    """What an off-policy algorithm asks of VecNormalize, for the observations of `VecMaskInObservation`.

    The algorithm stores observations as they were before normalising, and normalises each batch that it replays.
    """

    def __init__(self, normalize: VecNormalize, masked: VecMaskInObservation) -> None:
        inner = masked.venv.observation_space
        if spaces.flatdim(normalize.observation_space) != spaces.flatdim(inner):
            raise ValueError(
                "A wrapper outside VecNormalize changes the observation, which Stable-Baselines3's replay buffers do "
                "not allow. Use the order VecMaskInObservation(VecNormalize(VecFrameStack(venv)))."
            )
        self._normalize = normalize
        self._masked = masked
        self._is_dict = isinstance(inner, spaces.Dict)
        self.get_original_reward = normalize.get_original_reward
        self.normalize_reward = normalize.normalize_reward

    def get_original_obs(self) -> Observations:
        return self._masked._observe(self._normalize.get_original_obs())

    def normalize_obs(self, obs: Observations) -> Observations:
        return self._with_mask(self._normalize.normalize_obs(self._features(obs)), obs)

    def unnormalize_obs(self, obs: Observations) -> Observations:
        return self._with_mask(self._normalize.unnormalize_obs(self._features(obs)), obs)

    def _features(self, obs: Observations) -> Any:
        if self._is_dict:
            return obs
        return obs[FEATURES_KEY]

    def _with_mask(self, features: Any, obs: Observations) -> Observations:
        if not self._is_dict:
            features = {FEATURES_KEY: features}
        return {**features, MASK_KEY: obs[MASK_KEY]}


def normalize_for_replay(env: VecEnv | None) -> Any:
    """The outermost VecNormalize of `env` as the replay buffer needs it, or None."""
    masked = None
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecNormalize):
            if masked is None:
                return env
            return NormalizeBeneathMask(env, masked)
        if isinstance(env, VecMaskInObservation):
            masked = env
        env = env.venv
    return None


def refuse_normalized_mask(algorithm: BaseAlgorithm | None, decoder: Decoder) -> None:
    """For a mask that `PackActions` has spread. Normalised flags show in their values, but limits may look sound."""
    if algorithm is None:
        return
    normalize = algorithm.get_vec_normalize_env()
    if normalize is None or not normalize.norm_obs:
        return
    normalized = normalize.norm_obs_keys or []
    spread = [key for key in decoder.mask_keys if key != decoder.mask_key]
    if any(key in spread for key in normalized):
        features = [key for key in normalized if key not in spread]
        raise ValueError(f"VecNormalize would change the mask in {spread}. Pass it norm_obs_keys={features}.")
