"""The `dyno` command. It starts without importing torch."""
