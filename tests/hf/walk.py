"""Uses each public name of HF's, under both imports, and prints as JSON what came of it.

It is a program, since the threads of polars and faiss would keep later tests of the same process from forking.
"""

import dataclasses
import json
import os
import sqlite3
import sys
import tempfile
import traceback
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq

import parmap
from parmap.hf.disguise import IN_INFO
from tests.hf.uploads import upload_hub

CLASSES = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
COLUMNS = {"n": [2, 0, 1], "label": [0, 1, 0], "text": ["c", "a", "b"], "v": [[2.0, 0.0], [0.0, 0.0], [1.0, 0.0]]}

UNTRIED = {
    "add_elasticsearch_index": "needs an Elasticsearch server",
    "load_elasticsearch_index": "needs an Elasticsearch server",
    "from_spark": "needs Spark and Java",
    "to_tf_dataset": "needs TensorFlow",
}

# In these, `f` is the name's value, `x` is a dataset of the class, and `lib` is the library. A name without a line
# here is read if it is a property, and else called without arguments. Names that share a line are used alike.
METHODS = {
    "add_column": "f('m', [7, 8, 9])",
    "add_faiss_index": "f('v') is x, x.search('v', QUERY, 2).indices",
    "add_faiss_index_from_external_arrays": "f(np.eye(2, dtype='float32'), 'e'), x.search('e', QUERY, 1).indices",
    "add_item": "f({'n': 5, 'label': 1, 'text': 'z', 'v': [5.0, 5.0]})",
    "align_labels_with_mapping": "f({'no': 1, 'yes': 0}, 'label')",
    "batch repeat skip take": "f(2)",
    "cache_files cleanup_cache_files": "type(f() if callable(f) else f).__name__",
    "cast": "f(lib.Features({**FEATURES, 'n': lib.Value('float32')}))",
    "cast_column": "f('n', lib.Value('float32'))",
    "class_encode_column remove_columns select_columns sort unique": "f('text')",
    "clear": "f(), len(x)",
    "copy items keys values": "list(f())",
    "data": "[t.to_pydict() for t in (f.values() if isinstance(f, dict) else [f])]",
    "decode": "f(False)",
    "drop_index": "x.add_faiss_index('v').list_indexes(), f('v'), x.list_indexes()",
    "filter": "f(lambda row: row['n'] > 0)",
    "formatted_as": "(block := f('numpy')).__enter__(), type(first(x)['v']), block.__exit__(None, None, None)",
    "from_buffer": "f(pa.py_buffer(Path('rows.arrow').read_bytes()))",
    "from_csv": "f(by_split(x, 'rows.csv'), features=lib.Features(n=lib.Value('int8'), text=lib.Value('string')))",
    "from_dict": "f(COLUMNS, FEATURES)",
    "from_file": "f('rows.arrow')",
    "from_generator": "f(lambda: iter([{'n': 1}]), lib.Features(n=lib.Value('int8')))",
    "from_json": "f(by_split(x, 'rows.jsonl'))",
    "from_list": "f([{'n': 1}, {'n': 2}])",
    "from_pandas": "f(pandas.DataFrame({'n': [1, 2]}))",
    "from_parquet": "f(by_split(x, 'rows.parquet'), columns=['text'])",
    "from_polars": "f(polars.DataFrame({'n': [1, 2]})), f(polars.LazyFrame({'n': [1, 2]}))",
    "from_sql": "f('SELECT 1 AS n', sqlite3.connect(':memory:'), lib.Features(n=lib.Value('int8')))",
    "from_text": "f(by_split(x, 'rows.csv'))",
    "fromkeys": "list(f(['a']))",
    "get pop setdefault": "f('train')",
    "get_index": "x.add_faiss_index('v') and f('v').faiss_index.ntotal",
    "get_nearest_examples search": "x.add_faiss_index('v') and f('v', QUERY, 2)",
    "get_nearest_examples_batch search_batch": "x.add_faiss_index('v') and f('v', QUERY[None], 2)",
    "info": "f.description, f.features",
    "is_index_initialized": "f('v'), x.add_faiss_index('v') and f('v')",
    "iter": "f(2)",
    "list_indexes": "f(), x.add_faiss_index('v') and f()",
    "load_faiss_index save_faiss_index": (
        "x.add_faiss_index('v').save_faiss_index('v', 'v.faiss'), x.load_faiss_index('w', 'v.faiss'),"
        "x.search('w', QUERY, 2)"
    ),
    "load_from_disk save_to_disk": "x.save_to_disk('saved'), type(x).load_from_disk('saved')",
    "load_state_dict state_dict": (
        "next(rows := iter(x)), (other := x.with_format(None)).load_state_dict(x.state_dict()), list(other)"
    ),
    "map": "list(first(f(lambda row: {'m': row['n'] + 1})).items())",
    "push_to_hub": "f('me/rows').oid, {path: (t.to_pydict(), t.schema.types) for path, t in HUB.committed.items()}",
    "rename_column": "f('n', 'm')",
    "rename_columns": "f({'n': 'm'})",
    "reset_format": "x.set_format('numpy'), f(), x",
    "select": "f([2, 0])",
    "set_epoch": "f(3), x.epoch",
    "set_format": "f('numpy', ['v']), first(x)",
    "set_transform": "f(lambda batch: {'m': batch['n']}), first(x)",
    "shard": "f(1, 0)",
    "shuffle": "sorted(row['n'] for row in train(f(seed=0)))",
    "to_csv": "x.remove_columns('v').to_csv('out.csv'), Path('out.csv').read_text()",
    "to_json": "f('out.jsonl') > 0, list(map(json.loads, Path('out.jsonl').read_text().splitlines()))",
    "to_parquet": "f('out.parquet') > 0, lib.Dataset.from_parquet('out.parquet')",
    "to_sql": (
        "x.remove_columns('v').to_sql('t', con := sqlite3.connect(':memory:')), list(con.execute('SELECT * FROM t'))"
    ),
    "train_test_split": "f(test_size=1, seed=0)",
    "update": "f(test=x['train']), x",
    "with_format": "first(f('polars')), first(f('numpy'))['v']",
    "with_transform": "first(f(lambda batch: {'m': batch['n']}))",
}
TOP_LEVEL = {
    "Array2D Array3D Array4D Array5D": (
        "column(lib, f((1,) * int(f.__name__[5]), 'int8'), np.ones((1,) * int(f.__name__[5]), int).tolist())"
    ),
    "ArrowBasedBuilder": "built(f, _generate_tables=lambda self: iter([(0, pa.table({'n': [1]}))]))",
    "GeneratorBasedBuilder SplitGenerator": (
        "built(lib.GeneratorBasedBuilder, _generate_examples=lambda self: iter([(0, {'n': 1})]))"
    ),
    "DatasetBuilder load_dataset_builder": (
        "isinstance(b := lib.load_dataset_builder('json', data_files='rows.jsonl', features=FEATURES),"
        "lib.DatasetBuilder), b.download_and_prepare(), b.as_dataset('train').to_list()"
    ),
    "Audio": "f(sampling_rate=8000), column(lib, lib.Value('string'), 'a.wav').cast_column('c', f(decode=False))",
    "BioSequence BioStructure Image Mesh Nifti Pdf Video": (
        "(ds := column(lib, f(decode=False), {'bytes': b'content', 'path': None})), isinstance(ds.features['c'], f)"
    ),
    "BuilderConfig": "f(name='small').name",
    "ClassLabel": "column(lib, f(names=['no', 'yes']), 'yes')",
    "Column": "list(f(x, 'n')), isinstance(x['n'], f)",
    "IterableColumn": "list(f(stream := x.to_iterable_dataset(), 'n')), isinstance(stream['n'], f)",
    "Dataset": "f(pa.table({'n': [1]}))",
    "DatasetDict": "f(train=x)",
    "IterableDataset": "isinstance(x.to_iterable_dataset(), f)",
    "IterableDatasetDict": "f(train=x.to_iterable_dataset())",
    "DatasetInfo": "lib.Dataset.from_dict({'n': [1]}, info=f(description='Ones')).description",
    "DownloadConfig": "lib.load_dataset_builder('repo', download_config=f(max_retries=2)).name",
    "DownloadManager StreamingDownloadManager": "Path(f().download(os.path.abspath('rows.csv'))).read_text()",
    "DownloadMode": "lib.load_dataset('json', data_files='rows.jsonl', download_mode=f.FORCE_REDOWNLOAD)",
    "VerificationMode": "lib.load_dataset('json', data_files='rows.jsonl', verification_mode=f.NO_CHECKS)",
    "Features": "f(n=lib.Value('int8'))",
    "Json": "column(lib, f(), {'a': [1]})",
    "LargeList List Sequence": "column(lib, f(lib.Value('int8')), [1])",
    "NamedSplit": "lib.load_dataset('json', data_files='rows.jsonl', split=f('train'))",
    "NamedSplitAll": "lib.load_dataset('json', data_files='rows.jsonl', split=f())",
    "ReadInstruction": "lib.load_dataset('json', data_files='rows.jsonl', split=f('train', to=2, unit='abs'))",
    "Split": "lib.load_dataset('json', data_files='rows.jsonl', split=f.TRAIN)",
    "SplitBase": "isinstance(lib.NamedSplit('train'), f)",
    "SplitDict SplitInfo": "(d := lib.SplitDict()).add(lib.SplitInfo('train', num_examples=2)), d.total_num_examples",
    "SubSplitInfo": "f(types.SimpleNamespace(num_examples=2)).num_examples",
    "Translation": "column(lib, f(['de', 'en']), {'en': 'cat', 'de': 'Katze'})",
    "TranslationVariableLanguages": "column(lib, f(['de', 'fr']), {'fr': ['chatte', 'chat'], 'de': 'Katze'})",
    "Value": "column(lib, f('int8'), 1)",
    "Version": "f('1.2.3').minor",
    "are_progress_bars_disabled disable_progress_bars enable_progress_bars": (
        "lib.enable_progress_bars(), lib.are_progress_bars_disabled(),"
        "lib.disable_progress_bars(), lib.are_progress_bars_disabled()"
    ),
    "disable_progress_bar enable_progress_bar is_progress_bar_enabled": (
        "lib.enable_progress_bar(), lib.is_progress_bar_enabled(),"
        "lib.disable_progress_bar(), lib.is_progress_bar_enabled()"
    ),
    "disable_caching enable_caching is_caching_enabled": (
        "lib.disable_caching(), lib.is_caching_enabled(), lib.enable_caching(), lib.is_caching_enabled()"
    ),
    "concatenate_datasets interleave_datasets": "f([x, x.select([1, 2])])",
    "experimental": "f(len)('ab')",
    "get_dataset_config_info": "f('repo').features",
    "get_dataset_infos": "list(f('repo'))",
    "get_dataset_config_names get_dataset_default_config_name get_dataset_split_names load_dataset": "f('repo')",
    "load_from_disk": "x.save_to_disk('saved'), f('saved')",
    "percent": "f[:10]",
    "tqdm": "list(f(range(2)))",
}


def features_of(lib):
    label, floats = lib.ClassLabel(names=["no", "yes"]), lib.List(lib.Value("float64"))
    return lib.Features(n=lib.Value("int64"), label=label, text=lib.Value("string"), v=floats)


def example(lib, owner):
    info = lib.DatasetInfo(description="Three rows", license="MIT", download_size=3, features=features_of(lib))
    ds = lib.Dataset.from_dict(COLUMNS, info=info, split="train")
    one = ds.to_iterable_dataset() if owner.startswith("Iterable") else ds
    if lib is not parmap:
        one._info, one._split = ds.info, ds.split  # HF's to_iterable_dataset drops them.
    return getattr(lib, owner)(train=one) if owner.endswith("Dict") else one


def train(x):
    return x["train"] if isinstance(x, dict) else x


def first(x):
    return next(iter(train(x)))


def by_split(x, path):
    return {"test": path} if isinstance(x, dict) else path


def column(lib, feature, value):
    return lib.Dataset.from_dict({"c": [value]}, lib.Features(c=feature))


def built(base, **methods):
    import datasets

    methods["_info"] = lambda self: datasets.DatasetInfo(features=parmap.Features(n=parmap.Value("int64")))
    methods["_split_generators"] = lambda self, manager: [parmap.SplitGenerator("train")]
    builder = type(f"Own{base.__name__}", (base,), methods)(cache_dir="built")
    builder.download_and_prepare()
    return builder.as_dataset("train").to_list()


def plain(value, lib):
    """Return what must be equal under both imports. A dataset must be of the imported library's class."""
    for name in CLASSES:
        if isinstance(value, getattr(sys.modules["datasets"], name)):
            assert issubclass(type(value), getattr(lib, name)), f"{type(value)} came from {lib.__name__}"
            if isinstance(value, dict):
                return [name, plain(dict(value), lib)]
            features = value.features or value._resolve_features().features
            return [name, features.to_dict(), plain(list(value), lib)]
    if isinstance(value, polars.DataFrame):
        return ["polars", value.to_dicts()]
    if isinstance(value, pandas.DataFrame):
        return ["pandas", plain(value.to_dict("list"), lib)]
    if isinstance(value, np.ndarray | np.generic):
        return ["numpy", value.tolist()]
    if isinstance(value, Mapping):
        return {str(key): plain(item, lib) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [plain(item, lib) for item in value]
    return dataclasses.asdict(value) if dataclasses.is_dataclass(value) else value


def use(lib, owner, name, hub):
    """Use a name in a new folder."""
    os.chdir(tempfile.mkdtemp(dir=START))
    rows = pa.table(COLUMNS)
    pq.write_table(rows, "rows.parquet")
    with pa.ipc.new_stream("rows.arrow", rows.schema) as writer:
        writer.write(rows)
    Path("rows.csv").write_text("n,text\n1,a\n2,b\n")
    Path("repo").mkdir()
    for path in ("rows.jsonl", "repo/train.jsonl"):
        Path(path).write_text("\n".join(map(json.dumps, rows.to_pylist())))
    hub.committed = {}
    x = example(lib, owner or "Dataset")
    f = getattr(x if owner else lib, name)
    lines = (line for names, line in (METHODS if owner else TOP_LEVEL).items() if name in names.split())
    given = {"lib": lib, "x": x, "f": f, "HUB": hub, "FEATURES": features_of(lib), "QUERY": np.float32([0.9, 0])}
    given |= {"sqlite3": sqlite3, "types": types}
    return plain(eval(next(lines, "f()" if callable(f) else "f"), globals() | given), lib)


def public_names(datasets):
    for name, value in vars(datasets).items():
        if name[0] != "_" and not isinstance(value, ModuleType):
            yield "", name, name in parmap.__all__
    for owner in CLASSES:
        for name in dir(getattr(datasets, owner)):
            if name[0] != "_":
                yield owner, name, name in IN_INFO or name in dir(getattr(parmap, owner))


def walk(hub):
    import datasets

    assert hub.url == datasets.config.HF_ENDPOINT
    datasets.disable_progress_bars()
    found, failures = {}, {}
    for owner, name, is_ours in list(public_names(datasets)):
        outcome = "untried" if name in UNTRIED else "ours" if is_ours else "handed over"
        found.setdefault(owner or "top level", {}).setdefault(outcome, []).append(name)
        try:
            if name in UNTRIED:
                assert callable(getattr(example(parmap, owner), name))
            else:
                ours, theirs = use(parmap, owner, name, hub), use(datasets, owner, name, hub)
                assert ours == theirs, f"{ours}\n!=\n{theirs}"
        except Exception:
            failures[f"{owner}.{name}"] = traceback.format_exc(limit=-3)
    return {"found": found, "failures": failures}


if __name__ == "__main__":
    START = os.getcwd()
    with upload_hub() as server:
        os.environ.update(HF_ENDPOINT=server.url, HF_TOKEN="dummy", HF_HUB_OFFLINE="0", HF_DATASETS_OFFLINE="0")
        os.environ.update(HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
        os.environ.update(HF_HOME=START, HF_DATASETS_CACHE=START, USE_TORCH="0", TRANSFORMERS_OFFLINE="0")
        os.environ.pop("HF_DATASETS_DISABLE_PROGRESS_BARS", None)
        print(json.dumps(walk(server)))
