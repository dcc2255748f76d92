"""Which packages a run gets. The server's index is a folder of tiny wheels."""

import importlib.util
import os
import subprocess
import sys

import pytest
import uv
from lab import files_of, publish, write

from pathways_plugin.common.errors import SetupError
from pathways_plugin.runs import packages, project

pytestmark = [pytest.mark.any_server, pytest.mark.any_jax]

SHOW = (
    "import apple, pip_of_apple, jax; print(apple.version, pip_of_apple.version, jax.__version__)"
)


@pytest.fixture(scope="module", autouse=True)
def index(lab_server):
    for version in "123":
        publish(lab_server.index, "apple", version, "pip_of_apple", "jax>=999")
        publish(lab_server.index, "pip_of_apple", version)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """What the laptop has installed."""
    write(site := tmp_path / "site", files_of("apple", "2", "pip_of_apple", "jax"))
    write(site, files_of("pip_of_apple", "1"))
    monkeypatch.syspath_prepend(site)
    return site


def describe(folder, files, *more):
    write(folder := folder / "project", files)
    return packages.describe(project.read(folder), folder, more)


def test_they_have_the_laptops_versions_and_the_servers_jax_and_come_once(laptop, site):
    import jax

    text = "# café\r\napple>=1 \\\r\n  --hash=sha256:0\r\njax[cuda12]==0.1\r\npathways-plugin\r\n"
    laptop.write({"requirements.txt": text.encode("utf-16")})
    first = laptop.run("python", "-c", SHOW, PYTHONPATH=site).succeeds()
    laptop.write({"an edit": ""})
    second = laptop.run("python", "-c", SHOW, PYTHONPATH=site).succeeds()
    assert first.stdout == second.stdout == f"2 1 {jax.__version__}\n"
    assert ("installing" in first.stderr, "installing" in second.stderr) == (True, False)


def test_a_missing_package_is_named_with_the_cure(laptop, site):
    assert "`--with apple`" in laptop.run("python", "-c", SHOW, PYTHONPATH=site).fails().stderr
    cured = laptop.pathways("run", "--with", "apple==3", "--", "python", "-c", SHOW).succeeds()
    assert cured.stdout.startswith("3 3 ")


def test_one_that_cannot_be_had_is_named_with_the_cure(laptop, site):
    write(site, files_of("only_here", "7"))
    run = laptop.pathways("run", "--with", "only_here", "--", "true", PYTHONPATH=site)
    assert run.wait() == 125
    assert "only-here" in run.stderr and "--with NAME==VERSION" in run.stderr


def test_the_projects_own_modules_hide_no_others(laptop):
    settings = '[build-system]\n[project]\nname = "own"'
    laptop.write(
        {"pyproject.toml": settings, "src/logging.py": "1 / 0", "src/own.py": "", "lib/x.py": ""}
    )
    code = "import logging, own, x"
    laptop.run("python", "-c", code, PYTHONPATH=laptop.folder / "lib").succeeds()


def test_an_extra_is_installed_though_the_server_has_the_package(laptop):
    run = laptop.pathways("run", "--with", "etils[eapp]", "--", "true").fails()
    assert "installing" in run.stderr  # This index has no etils.


def test_a_wheel_in_the_project(laptop):
    publish(laptop.folder / "my wheels", "pear", "5")
    laptop.write({"requirements.txt": ".\\my wheels\\pear-5-py3-none-any.whl"})
    assert laptop.run("python", "-c", "import pear; print(pear.version)").succeeds().stdout == "5\n"


@pytest.mark.parametrize("folder", ["src", "lib"])
def test_an_editable_install_of_the_project(laptop, tmp_path, folder):
    """uv installs it, with a build backend that is a file of the project."""
    backend = f"""
        import os, zipfile
        def build_editable(out, *rest, **more):
            with zipfile.ZipFile(f"{{out}}/own-4-py3-none-any.whl", "w") as wheel:
                for name, text in {files_of("own", "4", "apple<2")!r}.items():
                    name == "own.py" or wheel.writestr(name, text)
                wheel.writestr("own.pth", os.path.abspath({folder!r}))
                points = "[console_scripts]" + chr(10) + "go = own:go"
                wheel.writestr("own-4.dist-info/entry_points.txt", points)
            return "own-4-py3-none-any.whl"
    """
    own = """
        import apple, importlib.metadata, os
        def go(): print(os.path.relpath(__file__), importlib.metadata.version("own"), apple.version)
    """
    settings = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    laptop.write({"pyproject.toml": settings, "backend.py": backend, f"{folder}/own.py": own})
    install = [uv.find_uv_bin(), "pip", "install", "-q", "--offline", "--no-cache", "--no-deps"]
    install += ["-p", sys.executable, "--target", tmp_path / "site", "-e", laptop.folder]
    subprocess.run(install, check=True)
    main = (
        f"import site; site.addsitedir({str(tmp_path / 'site')!r}); import pathways_plugin.__main__"
    )
    run = laptop.command(sys.executable, "-Pc", main, "run", "--", "go").succeeds()
    assert run.stdout == f"{folder}/own.py 4 1\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_requirements_as_people_save_them(tmp_path, site, encoding):
    write(site, files_of("fromconda", "6", origin={"url": "file:///croot/gone", "dir_info": {}}))
    lines = [
        "# dépendances",
        "--extra-index-url https://example.com/simple",
        "  Apple  # the fruit",
        "",
        "-r more\\base.txt",
        "-c limits.txt",
        "-e .",
        "fromconda @ file:///croot/gone",
        "git+https://example.com/a/my-tool.git@v1",
        "-e git+https://example.com/a/b.git#egg=named",
        'pywin32==306; sys_platform == "win32"',
    ]
    more = {
        "more/base.txt": "plum[stone]<3\n-r ../requirements.txt",
        "limits.txt": "pip-of-apple>1",
    }
    found = describe(tmp_path, {"requirements.txt": "\r\n".join(lines).encode(encoding), **more})
    assert [line.replace(" @", "@") for line in found["requirements"]] == [
        "Apple",
        "fromconda",
        "my-tool@ git+https://example.com/a/my-tool.git@v1",
        "named@ git+https://example.com/a/b.git#egg=named",
        "plum[stone]<3",
        'pywin32==306; sys_platform == "win32"',
    ]
    assert found["versions"] == {"apple": "2", "fromconda": "6"}
    assert found["import_folders"] == ["."]


def test_poetrys_table_and_condas_lines(tmp_path):
    table = """
        [tool.poetry.dependencies]
        python = "^3.11"
        plum = "0.1"
        pear = "^2.0"
        windows = {version = ">=1, <2", extras = ["x"], markers = "os_name == 'nt'"}
    """
    frozen = "absent @ file:///home/conda/feedstock_root/absent_1/work"
    found = describe(tmp_path, {"pyproject.toml": table, "requirements.txt": frozen})
    assert found["requirements"] == [
        "absent",
        "pear",
        "plum==0.1",
        'windows[x]<2,>=1; os_name == "nt"',
    ]


def test_an_editable_package_in_any_folder(tmp_path, site, monkeypatch):
    origin = {"url": (tmp_path / "project").as_uri(), "dir_info": {"editable": True}}
    write(
        site, files_of("mapped", "1", origin=origin) | {"mapped-1.dist-info/top_level.txt": "inner"}
    )
    spec = importlib.util.spec_from_file_location(
        "inner", tmp_path / "project/lib/inner/__init__.py"
    )
    monkeypatch.setitem(sys.modules, "inner", importlib.util.module_from_spec(spec))
    assert "lib" in describe(tmp_path, {"lib/inner/__init__.py": ""})["import_folders"]


def test_what_git_ignores_is_named_with_the_cure(laptop):
    laptop.write(
        {".gitignore": "_version.py\nx.npy", "p/__init__.py": "", "p/_version.py": "", "x.npy": ""}
    )
    assert "git add -f" in laptop.run("python", "-c", "import p._version").fails().stderr
    assert "x.npy is here" in laptop.run("python", "-c", "open('x.npy')").fails().stderr
    assert "use --with" in laptop.run("pip", "install", "x").fails().stderr


def test_a_lock_supplies_what_the_laptop_lacks(tmp_path, site):
    lock = """
        package = [
          {name = "apple", version = "1", source = {registry = "x"}},
          {name = "plum", version = "8", source = {registry = "x"}},
          {name = "member", version = "1", source = {editable = "libs/member"}},
          {name = "tool", version = "1", source = {git = "https://example.com/t?rev=main#abc"}},
        ]
    """
    files = {
        "uv.lock": lock,
        "pyproject.toml": '[project]\nname = "top"\ndependencies = ["apple", "member", "tool"]',
        "libs/member/pyproject.toml": '[project]\nname = "member"\ndependencies = ["plum"]',
        "libs/member/src/member.py": "",
    }
    found = describe(tmp_path, files)
    assert found["versions"] == {"apple": "2", "pip-of-apple": "1", "plum": "8"}
    assert found["requirements"][:2] == ["apple", "plum"]
    assert found["requirements"][2].endswith("git+https://example.com/t@abc")
    assert found["import_folders"] == ["libs/member/src"]


def test_a_checkout_outside_the_project_is_not_swapped_for_a_release(tmp_path, site):
    origin = {"url": site.as_uri(), "dir_info": {"editable": True}}
    write(site, files_of("forked", "1", origin=origin))
    with pytest.raises(SetupError, match="not among the files of the project"):
        describe(tmp_path, {"requirements.txt": "forked"})
    assert describe(tmp_path, {}, "forked==1")["requirements"] == ["forked==1"]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"requirements.txt": "numpy=2.0"}, "numpy=2.0"),
        ({"requirements.txt": "-r gone.txt"}, "gone.txt"),
        ({"pyproject.toml": "[project"}, "not valid TOML"),
        ({"requirements.txt": os.path.join("..", "other")}, "not among the files"),
    ],
)
def test_a_bad_declaration_is_named(tmp_path, files, said):
    with pytest.raises(SetupError, match=said):
        describe(tmp_path, files)
