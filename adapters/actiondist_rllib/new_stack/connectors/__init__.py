"""The connectors that `configure` puts among those of the user, and running them again from a checkpoint."""
