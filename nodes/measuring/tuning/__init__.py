"""The server's side of `dyno tune`, and the routes of the editor's two commands."""
