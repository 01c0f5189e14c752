"""From definitions, in folders and in code, to a registry of agents that are ready to run."""
