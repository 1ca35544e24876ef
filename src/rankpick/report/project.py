"""A project's notebooks, templates and report settings: `rankpick init`, and lookup with packaged fallbacks."""

import json
import re
from importlib.metadata import distribution
from pathlib import Path

from rankpick.exceptions import InputError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IS_WHEEL = (_PACKAGE_DIRECTORY / "template").is_dir()  # an editable install has the files at the top of the checkout
PACKAGED_DIRECTORY = _PACKAGE_DIRECTORY / "template" if _IS_WHEEL else _PACKAGE_DIRECTORY.parents[1]
SUPPORT_DIRECTORY = ".report"  # in a run directory: the files that Quarto needs besides the notebook
NOTEBOOK_FILE = "report.ipynb"
QUARTO_SETTINGS = "reports/_quarto.yml"
UPGRADE_STEP = (
    "move notebooks/, reports/templates/ and the .yml, .css, .bib and .lua files of reports/ out of the project, run "
    "`rankpick init .`, and apply your edits to the new copies. Params files and results need no change."
)
UPGRADE_HINT = f"If an older `rankpick init` wrote this file, {UPGRADE_STEP}"
# reports/assets is excluded: a project's copy of those filters and scripts would miss later fixes.
_COPIED_PATTERNS = (
    "notebooks/*.ipynb",
    "params/**/*",
    "reports/*.yml",
    "reports/*.css",
    "reports/*.bib",
    "reports/templates/**/*",
)

_README = """\
# Rank selection with rankpick

    conda env create --file environment.yml   # skip these two lines if rankpick is installed
    conda activate rankpick
    rankpick run params/*.yml

Then open `reports/index.html`.

| Directory | Holds |
|---|---|
| `params/` | One YAML file per dataset. Copy an example, and try it with `rankpick check` |
| `notebooks/` | The notebooks that `rankpick run` executes from this directory. Edit them freely |
| `reports/` | The prose as templates, references, Quarto settings and the theme; the results are written here |
"""
_ENVIRONMENT = """\
name: rankpick
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.14
  - quarto>=1.6
  - pip
  - pip:
      - jupyter
      - papermill
      - numpy
      - pandas
      - tensorly
      - tensorly-viz
      - seaborn
      - joblib
      - rfc3987  # otherwise jsonschema loads a parser that delays each run by 2 s
      {rankpick}
"""
_GITIGNORE = """\
.rankpick-env/
.ipynb_checkpoints/
notebooks/reports/
reports/*/
reports/index.html
reports/summary.csv
!reports/templates/
!reports/assets/
"""


def get_search_path(relative_path: str) -> list[Path]:
    """Return `relative_path` in the project, and then among the packaged files."""
    is_jupyter_directory = Path.cwd().name == "notebooks" and not Path("notebooks").is_dir()
    return [Path(".." if is_jupyter_directory else ".", relative_path), PACKAGED_DIRECTORY / relative_path]


def find_project_file(relative_path: str) -> Path:
    """Return the project's copy of a file if it exists, else the packaged file."""
    project_path, packaged_path = get_search_path(relative_path)
    return project_path if project_path.is_file() else packaged_path


def find_notebook(model_name: str) -> Path:
    """Return the notebook that runs `model_name`."""
    return find_project_file(f"notebooks/{model_name}.ipynb")


def _read_template_version(path: Path) -> int:
    """Read `template-version` from Quarto settings. Version 1 did not have the key."""
    match = re.search(rb"(?m)^template-version: *(\d+)", path.read_bytes())
    return int(match[1]) if match else 1


def check_template_version() -> None:
    """Raise InputError if `rankpick init` wrote the project for another template version than the packaged one."""
    path = find_project_file(QUARTO_SETTINGS)
    version, expected = _read_template_version(path), _read_template_version(PACKAGED_DIRECTORY / QUARTO_SETTINGS)
    if version != expected:
        remedy = f"To upgrade the project, {UPGRADE_STEP}" if version < expected else "Upgrade rankpick."
        raise InputError(
            f"{path}: the project has template version {version}, and this rankpick needs version {expected}. {remedy}"
        )


def _list_packaged_files() -> list[str]:
    paths = (path for pattern in _COPIED_PATTERNS for path in sorted(PACKAGED_DIRECTORY.glob(pattern)))
    relative_paths = (path.relative_to(PACKAGED_DIRECTORY) for path in paths if path.is_file())
    return [path.as_posix() for path in relative_paths if not any(part.startswith(".") for part in path.parts)]


def _get_requirement() -> str:
    """Return the URL that rankpick was installed from. The bare name would install whatever PyPI has under it."""
    origin = json.loads(distribution("rankpick").read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        return f"- rankpick @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    if origin:
        return f"- rankpick @ {origin['url']}"
    return "# Add rankpick here, as the path of its wheel or as git+URL. It is not on PyPI."


def init_project(directory: Path) -> tuple[list[str], list[str]]:
    """Write a project in `directory`. Returns the names of the new files, and of the existing ones that were kept."""
    if directory.is_file():
        raise InputError(f"{directory} is a file. Give a directory for the new project.")
    contents = {name: (PACKAGED_DIRECTORY / name).read_bytes() for name in _list_packaged_files()} | {
        "README.md": _README.encode(),
        "environment.yml": _ENVIRONMENT.format(rankpick=_get_requirement()).encode(),
        ".gitignore": _GITIGNORE.encode(),
    }
    existing_names = [name for name in contents if (directory / name).exists(follow_symlinks=False)]
    new_names = [name for name in contents if name not in existing_names]
    for name in new_names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(contents[name])
    return new_names, existing_names
