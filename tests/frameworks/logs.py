"""Seeing what a Stable-Baselines3 logger writes."""

from stable_baselines3.common.logger import KVWriter


class Rows(KVWriter, list):
    def write(self, key_values, key_excluded, step=0):
        self.append(dict(key_values))
