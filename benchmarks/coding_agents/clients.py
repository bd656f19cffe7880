"""How each agent is pointed at the gateway, and kept from calling anything else."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MODEL = "coder"
KEY = "dummy-key"
TASK = "Write the word of the day to proof.txt, and say when it is done."
INSTALL = "npm install -g @openai/codex @anthropic-ai/claude-code opencode-ai"


class Launch(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def codex(url: str, home: Path) -> Launch:
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
        model = "{MODEL}"
        model_provider = "tidegate"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        otel.metrics_exporter = "none"
        features.plugins = false
        features.apps = false

        [model_providers.tidegate]
        name = "Tidegate"
        base_url = "{url}/v1"
        env_key = "TIDEGATE_KEY"
        wire_api = "responses"
        stream_idle_timeout_ms = 45000  # below the hold, so that pings are seen to count
    """)
    # Its sandbox does not start in most containers. The only command is the mock's own.
    return Launch(
        ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", TASK], {"TIDEGATE_KEY": KEY}
    )


def claude(url: str, home: Path) -> Launch:
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": MODEL,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    return Launch(["-p", TASK, "--allowedTools", "Bash"], environment)


def opencode(url: str, home: Path) -> Launch:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
        "models": {MODEL: {}},
    }
    config = {
        "provider": {"tidegate": provider},
        "enabled_providers": ["tidegate"],
        "model": f"tidegate/{MODEL}",
        "share": "disabled",
    }
    (home / "opencode.json").write_text(json.dumps(config))
    switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    environment = {f"OPENCODE_DISABLE_{name}": "1" for name in switches}
    environment |= {"OPENCODE_CONFIG": str(home / "opencode.json"), "npm_config_offline": "true"}
    return Launch(["run", TASK], environment)


CLIENTS: dict[str, Callable[[str, Path], Launch]] = {"codex": codex, "claude": claude, "opencode": opencode}


def bare_environment(home: Path) -> dict[str, str]:
    return {"HOME": str(home), "PATH": os.environ["PATH"]}
