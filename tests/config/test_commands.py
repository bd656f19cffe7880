import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.config.support import serve_config
from tidegate.cli.main import COMMANDS, main
from tidegate.config.serve import ServeConfig


def test_check_prints_everything_but_secrets(capsys):
    Path("c.toml").write_text(
        """
        api_key = "secret-1"
        admin_key = "secret-2"
        worker_api_key = "secret-3"
        shared_state = "redis://me:secret-4@store:6379/0?password=secret-5"
        workers = [{ url = "a:1", api_key = "secret-6" }]
        tenants.team.keys = ["secret-7"]
        """
    )
    assert main(["check", "c.toml"]) == 0
    printed = capsys.readouterr().out
    assert "secret" not in printed
    assert tuple(yaml.safe_load(printed)) == ServeConfig.__struct_fields__


def test_what_check_prints_is_the_same_configuration(capsys):
    Path("c.yaml").write_text("worker_urls: [a:1]\npacing: off\nbuckets: [{id: x, plain: {policy: random}}]")
    main(["check", "c.yaml"])
    Path("full.yaml").write_text(capsys.readouterr().out)
    assert serve_config("--config full.yaml") == serve_config("--config c.yaml")


def test_check_prints_any_name_in_any_locale(monkeypatch):
    Path("c.toml").write_text('[tenants."équipe"]', encoding="utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "équipe".encode() in subprocess.check_output([sys.executable, "-m", "tidegate", "check", "c.toml"])


def test_check_passes_a_file_that_leaves_the_engines_to_flags(capsys):
    Path("c.toml").write_text("max_num_seqs = 4")
    assert main(["check", "c.toml"]) == 0
    assert "names no engine" in capsys.readouterr().err


@pytest.mark.parametrize("words", [["check", "c.toml"], ["serve", "--config", "c.toml"]])
def test_a_mistake_is_one_line_and_exit_code_2(words):
    Path("c.toml").write_text("prot = 1")
    done = subprocess.run([sys.executable, "-m", "tidegate", *words], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "tidegate: c.toml: prot: unknown key. Did you mean `port`?\n"


@pytest.mark.parametrize("command", ["serve", "engine"])
def test_a_model_without_torch_says_what_to_install(command, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main([command, "some/model"]) == 2
    assert 'pip install ".[engine]"' in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: tidegate {command}" in capsys.readouterr().out


def test_version_and_a_misspelt_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert main(["server"]) == 2
    printed = capsys.readouterr()
    assert printed.out.startswith("tidegate 0.")
    assert "Did you mean `serve`?" in printed.err
