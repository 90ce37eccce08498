"""How scripts/test.py gets a browser. The PATH holds only stand-ins, so no real package is touched."""

import os
import platform
import runpy

import bootstrap
import chromium
import host
import pytest

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the stand-ins are shell scripts")

APT = ["apt-get update -qq", "apt-get install -y -qq chromium"]
DOWNLOAD = ["pip install playwright", "playwright install chromium"]
REST = ["long install", "pytest -n2"]


class Machine:
    """A Debian with no browser and no way to download one, whose user is root."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.log, self.user, self.system = folder, folder / "log", 0, "debian"
        self.log.touch()
        self.packages("apt-get")
        self.python()
        monkeypatch.setenv("PATH", str(folder))
        monkeypatch.setattr(os, "geteuid", lambda: self.user)
        monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": self.system})
        monkeypatch.setattr(bootstrap, "set_up", lambda for_tests: self.log.write_text(f"{self.done()}long install\n"))
        for module in (bootstrap, chromium):
            monkeypatch.setattr(module, "PYTHON", folder / "python")

    def done(self):
        return self.log.read_text()

    def program(self, name, script=""):
        (self.folder / name).write_text(f"#!/bin/sh\ncd {self.folder}\n{script}\n")
        (self.folder / name).chmod(0o755)

    def packages(self, tool, has_it=True):
        install = "/bin/cp python chromium" if has_it else "exit 100"
        self.program(tool, f'echo {tool} "$@" >> log; case "$*" in *chromium) {install};; esac')

    def sudo(self, needs_password):
        self.user = 1000
        self.program(
            "sudo", "exit 1" if needs_password else 'shift; [ "$1" = true ] || { printf "sudo " >> log; "$@"; }'
        )

    def python(self, download="exit 1", collected=""):
        """The virtual environment's. `works` stands for a browser of Playwright's that starts."""
        self.program(
            "python",
            f"""case "$*" in
              "-c "*) [ -e works ];;
              "-m pip "*) echo pip $5 $6 >> log;;
              "-m playwright "*) shift; echo "$@" >> log; {download};;
              *--collect-only*) echo {collected};;
              *) echo pytest $4 >> log;;
            esac""",
        )

    def run(self, *arguments):
        assert runpy.run_path(str(host.ROOT / "scripts" / "test.py"))["main"](list(arguments)) == 0
        return self.done().splitlines()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.mark.parametrize("present", ["chromium", "google-chrome", "works"])
def test_a_browser_that_is_here_is_used(machine, present):
    machine.program(present)
    assert machine.run() == REST


def test_root_installs_the_systems_package_first(machine):
    assert machine.run() == [*APT, *REST]


def test_so_does_a_user_whose_sudo_asks_for_no_password(machine):
    machine.sudo(needs_password=False)
    assert machine.run() == [*(f"sudo {command}" for command in APT), *REST]


def test_ubuntu_is_not_given_apts_stub(machine):
    machine.system = "ubuntu"
    machine.python(download=": > works")
    assert machine.run() == [*DOWNLOAD, *REST]


@pytest.mark.parametrize("obstacle", ["password", "no package"])
def test_otherwise_playwright_downloads_one(machine, obstacle):
    machine.sudo(needs_password=True) if obstacle == "password" else machine.packages("apt-get", has_it=False)
    machine.python(download=": > works")
    assert machine.run() == [*(APT if obstacle == "no package" else []), *DOWNLOAD, *REST]


@pytest.mark.parametrize("download", ["exit 1", "exit 0"], ids=["no network", "a browser that cannot start"])
@pytest.mark.parametrize("arguments", [[], ["-x", "--tb=short"], ["-m", "not download"], ["tests/browser"]], ids=str)
def test_where_none_can_be_had_it_says_what_to_install_before_the_long_install(machine, arguments, download):
    machine.sudo(needs_password=True)
    machine.python(download)
    with pytest.raises(SystemExit, match=r'sudo apt-get install -y -qq chromium\n.*-m "not browser"'):
        machine.run(*arguments)
    assert machine.done().splitlines() == DOWNLOAD


@pytest.mark.parametrize("arguments", [["-m", "not browser"], ["-mserver"], ["tests/formats"], ["-k", "gguf"]], ids=str)
def test_a_run_with_no_browser_test_needs_no_browser(machine, arguments):
    assert machine.run(*arguments) == REST


def test_gpu_tests_need_no_browser_and_have_the_gpu_to_themselves(machine):
    assert machine.run("-m", "gpu") == ["long install", "pytest -n0"]


def test_only_the_second_pass_sees_the_newest_packages(machine, monkeypatch):
    monkeypatch.setattr(bootstrap, "get_newest", lambda: "newer")
    monkeypatch.setenv("PYTHONPATH", "mine")
    monkeypatch.delenv("DYNO_NEWEST", raising=False)
    machine.program("chromium")
    machine.program("python", 'shift 6; echo $PYTHONPATH $DYNO_NEWEST "$@" >> log')
    assert machine.run("-x")[-1] == "mine -x"
    assert machine.run("--newest", "-x")[-1] == "newer:mine 1 -m newest -x"


def test_a_selection_that_only_pytest_can_judge_gets_its_browser_afterwards(machine):
    machine.python(collected="tests/browser/test_charts.py::test_charts")
    assert machine.run("-k", "charts") == ["long install", *APT, "pytest -n2"]
