import importlib
import sys

import pytest

import parmap
from parmap.introspect import walk
from parmap.introspect.origins import Origin, origin_of, version_of


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Write files into a folder on `sys.path`."""

    def write(files, folder="site-packages"):
        for name, text in files.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path / folder)

    yield write
    for name in [name for name in sys.modules if name.startswith("sample")]:
        del sys.modules[name]


def imports_sample():
    import sample

    return sample.VALUE


def imports_sample_run():
    from sample import run

    return run()


def test_modules_are_told_apart_by_where_they_are(install):
    install({"sample.py": "", "sample.egg-info/PKG-INFO": ""}, "checkout")
    assert [origin_of(name) for name in ("json.decoder", "sys", "math")] == [Origin.STANDARD] * 3
    assert [origin_of(name) for name in ("numpy.linalg", "parmap.errors")] == [Origin.INSTALLED] * 2
    assert [origin_of(name) for name in ("__main__", __name__, "sample", "nowhere")] == [Origin.USER] * 4


def test_a_link_from_a_site_folder_to_a_checkout_is_the_users(install, tmp_path):
    install({"sample-1.0.dist-info/RECORD": ""})
    (tmp_path / "sample").mkdir()
    (tmp_path / "sample" / "__init__.py").touch()
    (tmp_path / "site-packages" / "sample").symlink_to(tmp_path / "sample")
    assert origin_of("sample") is Origin.USER


def test_what_an_import_inside_a_helper_registers_counts(install):
    registry = "STEPS = []\ndef load():\n    import sample_plugin\ndef run(): return STEPS, load()"
    install({"sample.py": registry, "sample_plugin.py": "import sample\nsample.STEPS.append(lambda: 1)"}, "scripts")
    assert "function sample_plugin.<lambda>" in walk({"function": imports_sample_run}, digest=True).parts


def test_a_module_with_a_standard_name_is_still_the_users(install, monkeypatch):
    install({"this.py": ""}, "scripts")
    monkeypatch.delitem(sys.modules, "this", raising=False)
    assert origin_of("this") is Origin.USER


def test_a_package_is_found_under_a_distribution_of_another_name(install):
    install({"sample/__init__.py": "", "py_other-2.5.dist-info/RECORD": "sample/__init__.py,,\n"})
    assert "2.5" in version_of("sample")


def test_a_package_from_a_folder_or_repository_counts_by_its_files(install):
    files = {"sample.py": "", "sample-1.dist-info/direct_url.json": "{}"}
    install({**files, "sample-1.dist-info/RECORD": "sample.py,sha256=a,1"})
    before = version_of("sample")
    install({"sample-1.dist-info/RECORD": "sample.py,sha256=b,1"})
    assert version_of("sample") != before


def test_a_package_without_metadata_counts_by_its_files(install):
    install({"sample/__init__.py": "", "sample/inner.py": "A = 1"})
    before = version_of("sample")
    install({"sample/inner.py": "A = 2"})
    assert version_of("sample") != before


def test_a_package_upgraded_since_its_import_is_not_taken_for_the_new_release(install):
    install({"sample.py": "__version__ = '1.0'", "sample-2.0.dist-info/RECORD": ""})
    on_disk = version_of("sample")
    importlib.import_module("sample")
    assert version_of("sample") != on_disk


def test_a_package_imported_in_a_function_counts_without_being_imported(install):
    install({"sample.py": "VALUE = 1\n__version__ = '1.0'", "sample-1.0.dist-info/RECORD": ""})
    before = walk({"function": imports_sample}, digest=True)
    assert before.packages == {"sample"}
    assert "sample" not in sys.modules
    imports_sample()
    assert walk({"function": imports_sample}, digest=True).digest == before.digest


def test_a_users_module_is_imported_only_for_a_digest(install):
    install({"sample.py": "VALUE = 1"}, "scripts")
    assert walk({"function": imports_sample}).is_partial
    assert "sample" not in sys.modules
    assert "global sample.VALUE" in walk({"function": imports_sample}, digest=True).parts


def test_a_users_module_that_fails_to_import_cannot_be_hashed(install):
    install({"sample.py": "raise SystemExit('no GPU')"}, "scripts")
    assert walk({"function": imports_sample}, digest=True).unhashable == [
        "imports_sample: importing sample raised SystemExit: no GPU"
    ]


def test_an_optional_module_counts_once_it_is_there(install):
    before = walk({"function": imports_sample}, digest=True).digest
    install({"sample.py": "VALUE = 1"}, "scripts")
    assert before not in (None, walk({"function": imports_sample}, digest=True).digest)


def test_a_key_outlives_an_upgrade_of_parmap(monkeypatch):
    label = parmap.ClassLabel(names=["a", "b"])
    before = walk({"features": parmap.Features({"label": label})}, digest=True)
    assert set(before.parts) == {"features", "package parmap", "Python"}
    label.str2int("a")
    assert walk({"features": parmap.Features({"label": label})}, digest=True).digest == before.digest
    monkeypatch.setattr(parmap, "__version__", "99")
    assert walk({"features": parmap.Features({"label": label})}, digest=True).digest == before.digest


def test_a_key_needs_no_slow_import(run_script):
    script = """
        import sys, xxhash
        from parmap.introspect import walk
        print(sorted(walk({"function": lambda: xxhash.xxh64}, digest=True).packages))
        print(sorted({"importlib.metadata", "cloudpickle", "dill", "numpy"} & set(sys.modules)))
    """
    assert run_script(script).stdout == "['xxhash']\n[]\n"
