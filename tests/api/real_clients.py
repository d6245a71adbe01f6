"""Has Codex, Claude Code and opencode each do a task with a tool against a local nibble, and checks the prefix cache.

    npm install --prefix DIR @openai/codex @anthropic-ai/claude-code opencode-ai
    build/venv-test/bin/python tests/api/real_clients.py DIR/node_modules/.bin [NAME...]

The model recites a script. Each client gets an empty home, with its telemetry and its updates off.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from scripted import write_agent_model
from serving import Server

TASK = "Make the file."
TOUCH = "touch made"


def codex(url, home):
    settings = [
        'model_provider="nibble"',
        f'model_providers.nibble={{name="nibble", base_url="{url}/v1", wire_api="responses"}}',
        "analytics.enabled=false",
        "feedback.enabled=false",
        "check_for_update_on_startup=false",
        "features.plugins=false",
    ]
    flags = [word for setting in settings for word in ("-c", setting)]
    return ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "-m", "m", *flags, TASK], {}


def claude(url, home):
    return ["claude", "-p", TASK, "--allowedTools", f"Bash({TOUCH})"], {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "ANTHROPIC_MODEL": "m",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "m",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


def opencode(url, home):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"m": {}}}
    config = {
        "provider": {"nibble": provider},
        "enabled_providers": ["nibble"],
        "autoupdate": False,
        "share": "disabled",
    }
    (home / "opencode.json").write_text(json.dumps(config))
    switches = ["MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
    return ["opencode", "run", "--title", "task", "-m", "nibble/m", TASK], {
        f"OPENCODE_DISABLE_{name}": "1" for name in switches
    }


CLIENTS = {
    codex: ("exec_command", {"cmd": TOUCH}),
    claude: ("Bash", {"command": TOUCH}),
    opencode: ("bash", {"command": TOUCH, "description": "Make it"}),
}


def run(client, programs):
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        with Server(write_agent_model(Path(model), *CLIENTS[client]), "--threads", "1", "--dtype", "auto") as server:
            command, variables = client(server.url, home)
            variables |= {"HOME": folder, "PATH": f"{programs}:{os.environ['PATH']}"}
            result = subprocess.run(
                command, cwd=home, env=variables, input="", capture_output=True, text=True, timeout=300
            )
            requests = server.metric("request_prompt_tokens_count")
            hits, queried = (server.metric(f"prefix_cache_{name}_total") for name in ("hits", "queries"))
        # Of two prompts, the first is at least as long as what the second found cached.
        share = hits / max(queried - hits, 1)
        passed = (home / "made").exists() and "All done." in result.stdout and requests == 2 and share >= 0.9
        verdict = "ok" if passed else "FAIL"
        print(f"{verdict} {client.__name__}: {requests:.0f} requests, at least {share:.1%} of the second cached")
        if not passed:
            print(result.stdout[-1500:], result.stderr[-1500:])
    return passed


if __name__ == "__main__":
    chosen = [client for client in CLIENTS if client.__name__ in sys.argv[2:]] or CLIENTS
    outcomes = [run(client, Path(sys.argv[1]).resolve()) for client in chosen]
    sys.exit(0 if all(outcomes) else 1)
