"""Generates clients from the spec. TypeScript needs npm, and Java and Go need a Java runtime."""

import argparse
import fcntl
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
# The generators have their own environment, since they pin other versions of our dependencies.
TOOLS = HERE.parent / "build/generators"
NEEDS = {"python": sys.executable, "typescript": "npm", "java": "java", "go": "java"}


def _run(*command: str | Path, cwd: Path | None = None) -> None:
    path = f"{TOOLS / 'bin'}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, check=True, cwd=cwd, env={**os.environ, "PATH": path})


def _install_tools() -> None:
    wanted, installed = HERE / "requirements.txt", TOOLS / "requirements.txt"
    with wanted.open() as requirements:
        fcntl.flock(requirements, fcntl.LOCK_EX)  # Another run may be installing them.
        if not installed.exists() or installed.read_text() != requirements.read():
            venv.create(TOOLS, clear=True, with_pip=True)
            _run("pip", "install", "--quiet", "--disable-pip-version-check", "-r", wanted)
            shutil.copy(wanted, installed)


def generate(language: str, spec: Path, folder: Path) -> None:
    if language == "typescript":
        shutil.copytree(HERE / language, folder, dirs_exist_ok=True)
        shutil.copy(spec, folder / "openapi.json")
        _run("npm", "install", "--no-audit", "--no-fund", "--no-update-notifier", cwd=folder)
        _run("npm", "run", "build", "--no-update-notifier", cwd=folder)
        return
    _install_tools()
    config = HERE / f"{language}.yaml"
    if language == "python":
        flags = ["--config", config, "--output-path", folder, "--overwrite", "--fail-on-warning"]
        _run("openapi-python-client", "generate", "--path", spec, *flags)
    else:
        _run("openapi-generator-cli", "generate", "-i", spec, "-c", config, "-o", folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("languages", nargs="*", help=f"of {', '.join(NEEDS)}; by default all")
    parser.add_argument("--spec", type=Path, default=HERE / "openapi.json")
    parser.add_argument("--out", type=Path, default=Path("build/clients"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for language in options.languages or NEEDS:
        if language not in NEEDS:
            parser.error(f"there is no client for {language}")
        if not shutil.which(NEEDS[language]):
            parser.error(f"the {language} client needs {NEEDS[language]} on the PATH")
        generate(language, options.spec, options.out / language)


if __name__ == "__main__":
    main()
