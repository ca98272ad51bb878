"""Runs one script of the workflow that `init --ci github` wrote, as a GitHub runner would."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.kiln import Result

PATH = ".github/workflows/modelkiln.yml"


def run_step(kiln, repository, job, name, given={}, before="", **env):  # noqa: B006
    """`given` has the repository's settings, such as `vars.NAME`. The summary is the repository's summary.md."""

    def evaluated(text):
        return re.sub(r"\$\{\{ (?:'(.*?)'|(\S+)) \}\}", lambda found: found[1] or given.get(found[2], ""), text)

    workflow = yaml.safe_load((repository / PATH).read_text(encoding="utf-8"))
    (step,) = (step for step in workflow["jobs"][job]["steps"] if step.get("name", "").startswith(name))
    assert "${{" not in step["run"]
    stated = {key: evaluated(value) for key, value in (workflow["env"] | step.get("env", {})).items()}
    (summary := repository / "summary.md").write_text("")
    environment = kiln.environment(**(stated | env), GITHUB_STEP_SUMMARY=str(summary), CI="true")
    environment["PATH"] = kiln.env.get("PATH") or f"{Path(sys.executable).parent}:{environment['PATH']}"
    program = f'modelkiln() {{ {shlex.join([sys.executable, "-P", "-m", "pipeline"])} "$@"; }}\n'
    done = subprocess.run(
        ["bash", "-e", "-c", program + before + step["run"]],
        cwd=repository,
        env=environment,
        capture_output=True,
        text=True,
    )
    return Result(done.returncode, done.stdout + done.stderr)
