"""The command line, short of starting ranks."""

import sys

import pytest

import symfuse
from symfuse import cli
from symfuse.launchers.run import run

pytestmark = pytest.mark.tooling


def exit_status(*argv):
    with pytest.raises(SystemExit) as exit:
        cli.main(argv)
    return exit.value.code


def test_version(capsys):
    assert exit_status("--version") == 0
    assert capsys.readouterr().out == f"symfuse {symfuse.__version__}\n"


@pytest.mark.parametrize("command", ["run", "bench", "tune", "doctor"])
def test_help(capsys, command):
    assert exit_status(command, "--help") == 0
    assert f"usage: symfuse {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["-n", "2", __file__], ([__file__], 2, "torchrun", False)),
        (["-n3", "--launcher", "mpirun", "--mps", "--", __file__], ([__file__], 3, "mpirun", True)),
        (["-n", "2", "-m", "a.b", "-x"], (["-m", "a.b", "-x"], 2, "torchrun", False)),
        (
            ["-n", "2", __file__, "--", "-n", "5", "--mps", "--help"],
            ([__file__, "--", "-n", "5", "--mps", "--help"], 2, "torchrun", False),
        ),
    ],
)
def test_run_leaves_the_scripts_arguments_alone(monkeypatch, argv, expected):
    monkeypatch.setattr(cli, "run", lambda *arguments: arguments)
    assert cli.main(["run", *argv]) == expected


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required: COMMAND"),
        (["run", __file__], "required: -n"),
        (["run", "-n", "0", __file__], "must be a positive integer, not '0'"),
        (["run", "-n", "2"], "name a script"),
        (["run", "-n", "2", "absent.py"], "no such script: absent.py"),
        (["run", "-n", "2", "--launcher", "srun", __file__], "invalid choice: 'srun'"),
        (["run", "-n", "2", "--launcher", "mpirun", __file__], "install Open MPI or MPICH"),
        (["run", "-n", "2", "--mps", __file__], "MPS needs nvidia-cuda-mps-control"),
        (["bench", "soak", "all-reduce"], "soak runs alone"),
        (["bench", "soak", "--hidden", "64"], "takes only --calls"),
        (["bench", "soak", "--calls", "0"], "must be an integer from 1"),
        (["bench", "barrier", "--break", "no-exit-barrier"], "are for soak"),
        (["tune", "soak"], "no algorithms to choose from"),
        (["doctor", "--ranks", "17"], "--ranks must be from 1 to 16"),
        (["doctor", "--timeout", "nan"], "--timeout must be a positive number"),
    ],
)
def test_mistakes_get_a_message(monkeypatch, tmp_path, capsys, argv, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert exit_status(*argv) == 2
    assert message in capsys.readouterr().err


def test_the_function_checks_its_arguments_too():
    with pytest.raises(ValueError, match="at least 1"):
        run([__file__], 0)
    with pytest.raises(ValueError, match="one of torchrun, mpirun"):
        run([__file__], 2, "srun")
