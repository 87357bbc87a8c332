"""RLModules, learners and connectors: RLlib's default API stack."""
