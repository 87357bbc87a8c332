"""ModelV2 and `custom_action_dist`: RLlib's old API stack."""
