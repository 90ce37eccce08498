"""The `dyno` command: a client of ComfyUI's server, and a file for each subcommand. Nothing imports it."""
