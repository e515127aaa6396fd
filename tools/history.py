"""Run asv over a range of commits and publish the site, for `make history`.

Usage: history.py RANGE [OPTION OF `asv run`]...
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from logit_bench.builds import instructions, storage

ASV = (sys.executable, "-m", "asv")
CONFIG_PATH = Path("asv.conf.json")


def run_git(*arguments: str) -> list[str]:
    return storage.run_command("git", *arguments).splitlines()


def select_branches(config: dict[str, Any]) -> list[str]:
    """Return branches that together contain every saved commit, since asv draws no others.

    The configured branches come first, then the current one, then other local and remote ones.
    """
    result_paths = Path(config["results_dir"]).glob("*/*-*.json")
    missing_commits = {json.loads(path.read_text())["commit_hash"] for path in result_paths}
    all_branches = run_git(
        "for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads", "refs/remotes"
    )
    candidates = [branch for branch in config["branches"] if branch in all_branches]
    candidates += [*run_git("rev-parse", "--abbrev-ref", "HEAD"), *all_branches]
    branches = []
    for branch in candidates:
        # asv follows only the first parent of a merge.
        commits = set(run_git("rev-list", "--first-parent", branch, "--"))
        if commits & missing_commits:
            branches.append(branch)
            missing_commits -= commits
    return branches or ["HEAD"]


def run_asv(config: dict[str, Any], *arguments: str) -> int:
    """Return the exit status of an asv command, run with `config` in place of asv.conf.json."""
    # asv runs in its configuration file's directory, where the benchmarks expect the repository.
    with tempfile.NamedTemporaryFile("w", dir=".", prefix=".asv-", suffix=".json") as config_file:
        json.dump(config, config_file)
        config_file.flush()
        return subprocess.call([*ASV, *arguments, "--config", config_file.name])


def main(arguments: Sequence[str]) -> int:
    if not arguments:
        sys.exit(__doc__)
    config = json.loads(CONFIG_PATH.read_text())
    if skip_reason := instructions.get_skip_reason():
        print(skip_reason, flush=True)
    if status := subprocess.call([*ASV, "machine", "--yes"]):
        return status
    # asv refuses to start if a configured branch is missing, as main is in some clones.
    run_options = ["run", "--skip-existing-successful", "--show-stderr", *arguments]
    run_status = run_asv(config | {"branches": ["HEAD"]}, *run_options)
    publish_status = run_asv(config | {"branches": select_branches(config)}, "publish")
    if run_status != 0 and publish_status == 0:
        print("asv reported the failures above. The site has the other results.", file=sys.stderr)
    return run_status or publish_status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
