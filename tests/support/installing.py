import shutil
import subprocess

import host


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_repository(folder):
    """The working tree as a fresh repository, so that what is not yet committed is tested too."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=host.ROOT).split("\0"):
        if (host.ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(host.ROOT / name, folder / name)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All"],
    ):
        run("git", *command, cwd=folder)
    return folder
