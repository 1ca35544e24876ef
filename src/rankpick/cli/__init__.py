"""The `rankpick` command, and the run lifecycle that it shares with notebooks."""
