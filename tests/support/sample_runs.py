"""Sample runs for the dashboard: a scripted agent that regresses, and HTML in every text that it controls."""

import json

UNTRUSTED_HTML = "</script><img src=x onerror=alert(1)><script>alert(2)</script>"

# Runs the steps selected by the model name, and prints them in Claude Code's transcript format.
_AGENT = """
import json, subprocess, sys

def emit(role, **block):
    print(json.dumps({"type": role, "message": {"content": [block]}}))

script = json.load(open("steps.json"))
for number, (message, command) in enumerate(script.get(sys.argv[1], script["default"])):
    emit("assistant", type="text", text=message)
    emit("assistant", type="tool_use", id=str(number), name="Bash", input={"command": command})
    done = subprocess.run(command, shell=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    emit("user", type="tool_result", tool_use_id=str(number), content=done.stdout, is_error=done.returncode != 0)
print(json.dumps({"type": "result", "subtype": "success", "result": "Done.", "total_cost_usd": 0.02}))
"""


def _make_task(name, prompt, verify, steps, **files):
    return {
        f"{name}/task.yaml": json.dumps({"prompt": prompt, "shims": ["sed"]}),
        f"{name}/verify.sh": verify,
        f"{name}/repo/steps.json": json.dumps(steps),
        **{f"{name}/repo/{path}": text for path, text in files.items()},
    }


def write_sample_suite(cli, blocked_port):
    """`blocked_port` is a loopback port that the test listens on. The "worse" model requests it via the proxy."""
    fetch = f"import urllib.request as web; web.urlopen('http://127.0.0.1:{blocked_port}', timeout=60)"
    read_step = ["First I will read the settings.", "cat settings"]
    port_steps = {
        "default": [read_step, ["The port is on the second line.", "sed -i s/80$/8080/ settings"]],
        "worse": [
            read_step,
            ["Let me look up the usual port.", f'no_proxy= NO_PROXY= python3 -c "{fetch}" 2>&1 | tail -n 1'],
            ["The port must be in the other file.", "sed -i s/80$/8080/ settings.ini"],
            ["I will add the port instead.", "echo port=9090 >> settings"],
        ],
    }
    html_step = [
        UNTRUSTED_HTML,
        f"echo '{UNTRUSTED_HTML}' | tee page.html '<img src=x onerror=alert(3)>'; printf '\\033[2J\\033]0;t\\007'",
    ]
    files = {
        **_make_task(
            "change-port",
            "Make the service listen on port 8080.",
            "grep -qx port=8080 settings || { echo 'the port is not 8080'; exit 1; }",
            port_steps,
            settings="name=shop\nport=80\ndebug=false\n",
        ),
        **_make_task(
            "add-readme", "Add a README.", "test -s README", {"default": [["Writing it.", "echo Shop > README"]]}
        ),
        **_make_task("hostile", UNTRUSTED_HTML, "cat page.html; exit 1", {"default": [html_step]}),
    }
    return cli.suite(files, name="shop")


def run_sample_suite(cli, suite, model, *arguments, code=1):
    agent = "--agent", "command", "--agent-cmd", json.dumps(["python3", "-c", _AGENT, "{model}"])
    options = "--model", model, "--transcript-format", "claude", "--sandbox-ack", "--json"
    return cli("run", suite, *agent, *options, *arguments, code=code).json["run"]
