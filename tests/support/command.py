"""The `dyno` command, as a process of its own."""

import json
import subprocess
import sys

import host

from comfyui_dyno.command.main import main

_START = f"import sys; sys.path[0] = {str(host.ROOT / 'scripts')!r}; import host; host.import_pack(); "
# A shell's background jobs, and so their children, ignore Ctrl-C.
_START += "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
_RUN = "from comfyui_dyno.command.main import main; code = main(); sys.exit(99 if 'torch' in sys.modules else code)"


def start(*arguments, first="pass"):
    """`first` is Python to run before the command. It exits with 99 if it has imported torch."""
    command = [sys.executable, "-c", f"{_START}{first}; {_RUN}", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")


def finish(process, code=0):
    """What it printed, or with code 2 its message."""
    out, errors = process.communicate(timeout=240)
    assert process.returncode == code and "Traceback" not in errors, out + errors
    if code == 2:
        assert errors.count("dyno: ") == 1, errors
        return errors.partition("dyno: ")[2]
    return out


def dyno(*arguments, code=0):
    return finish(start(*arguments), code)


def saved(path, content):
    path.write_text(json.dumps(content), encoding="utf-8")
    return path


def in_process(capsys, *arguments, code=0):
    """Far quicker than a process of its own. Gives what it printed, and its warnings and messages."""
    returned = main([*map(str, arguments)])
    out, errors = capsys.readouterr()
    assert returned == code, out + errors
    return out, errors
