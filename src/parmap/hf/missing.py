"""The errors for names that Hugging Face `datasets` has and parmap lacks.

They are `AttributeError`s, so `hasattr` stays False and code that probes for a method takes its other path.
"""

from opcode import opmap
from types import FrameType

# The public names of HF's that parmap lacks.
_ATTRIBUTES = {
    "Dataset": (
        "add_elasticsearch_index add_faiss_index add_faiss_index_from_external_arrays add_item "
        "align_labels_with_mapping builder_name citation config_name dataset_size description download_checksums "
        "download_size drop_index from_buffer from_csv from_json from_parquet from_polars from_spark from_sql "
        "from_text get_index get_nearest_examples get_nearest_examples_batch homepage is_index_initialized license "
        "list_indexes load_elasticsearch_index load_faiss_index push_to_hub repeat save_faiss_index search "
        "search_batch size_in_bytes supervised_keys to_polars to_sql to_tf_dataset version"
    ),
    "DatasetDict": "align_labels_with_mapping from_csv from_json from_parquet from_text push_to_hub",
    "IterableDataset": (
        "builder_name citation config_name dataset_size decode description download_checksums download_size from_csv "
        "from_dict from_file from_json from_list from_pandas from_parquet from_polars from_spark from_text homepage "
        "license push_to_hub size_in_bytes supervised_keys to_csv to_dict to_json to_list to_pandas to_parquet "
        "to_polars to_sql version"
    ),
    "IterableDatasetDict": "push_to_hub",
}
_TOP_LEVEL = (
    "Array2D Array3D Array4D Array5D ArrowBasedBuilder BioSequence BioStructure BuilderConfig Column DatasetBuilder "
    "DownloadConfig DownloadManager DownloadMode GeneratorBasedBuilder IterableColumn Mesh NamedSplit NamedSplitAll "
    "Nifti Pdf ReadInstruction SplitBase SplitDict SplitGenerator SplitInfo StreamingDownloadManager SubSplitInfo "
    "Translation TranslationVariableLanguages VerificationMode Version Video experimental get_dataset_config_info "
    "get_dataset_config_names get_dataset_default_config_name get_dataset_infos get_dataset_split_names "
    "load_dataset_builder percent tqdm"
)

# What HF's own functions read first from a dataset that passed their `isinstance` test.
_INTERNALS = ("_data", "_indices", "_ex_iterable")

_INSTEAD = {
    "from_csv": 'load_dataset("csv", data_files=...)',
    "from_json": 'load_dataset("json", data_files=...)',
    "from_parquet": 'load_dataset("parquet", data_files=...)',
    "from_text": 'load_dataset("text", data_files=...)',
    "add_item": "concatenate_datasets([ds, Dataset.from_list([item])])",
    "repeat": "concatenate_datasets([ds] * n)",
    "NamedSplit": 'a string such as "train"',
    "ReadInstruction": 'a string such as "train[:10%]"',
    "DownloadMode": 'a string such as "force_redownload"',
    "VerificationMode": 'a string such as "no_checks"',
}
_IN_INFO = (
    "builder_name citation config_name dataset_size description download_checksums download_size homepage license "
    "size_in_bytes supervised_keys version"
)
_INSTEAD.update({name: f"ds.info.{name}" for name in _IN_INFO.split()})


def missing_attribute(owner: str, name: str) -> AttributeError:
    """Return the error for an attribute that our class named `owner` lacks."""
    if name in _INTERNALS:
        return AttributeError(
            f"parmap's {owner} has no attribute {name!r}, which is internal to Hugging Face datasets. "
            "If one of its functions was given this dataset, call parmap's function of that name, or pass ds.to_hf()."
        )
    if name not in _ATTRIBUTES[owner].split():
        return AttributeError(f"{owner!r} object has no attribute {name!r}")
    if name.startswith("from_"):
        way = f"Call it in Hugging Face datasets and convert the result with {owner}.from_hf(); .to_hf() converts back."
    else:
        way = f"Hugging Face datasets does: convert with .to_hf(), as in ds.to_hf().{name}."
    return AttributeError(f"parmap's {owner} does not have {name!r}. {way}{_instead(name)}")


def missing_top_level(name: str, caller: FrameType | None, module: str = "parmap") -> AttributeError | ImportError:
    """Return the error for a name that one of our public modules lacks."""
    if name not in _TOP_LEVEL.split():
        return AttributeError(f"module {module!r} has no attribute {name!r}")
    # `from parmap import name` would drop an AttributeError, and its advice, for a bare ImportError.
    importing = caller is not None and caller.f_code.co_code[caller.f_lasti] == opmap["IMPORT_FROM"]
    return (ImportError if importing else AttributeError)(
        f"{module} does not have {name!r}. Import it from Hugging Face datasets, and convert datasets with .to_hf() "
        f"and Dataset.from_hf().{_instead(name)}"
    )


def _instead(name: str) -> str:
    return f" Or use {_INSTEAD[name]}." if name in _INSTEAD else ""
